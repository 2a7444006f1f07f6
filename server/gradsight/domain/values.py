"""The abstract values of Python. Values compare by identity, like the objects they stand for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gradsight.domain.blind_spots import BlindSpot
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import ANY, Shape
from gradsight.domain.symbols import Symbol
from gradsight.syntax.files import FunctionNode, Site, SourceFile

if TYPE_CHECKING:
    from gradsight.domain.tensors import Cut, Snapshot, Tensor


class Value:
    __slots__ = ()


@dataclass(eq=False, slots=True)
class Const(Value):
    value: Any
    varying: int = 0  # for a loop counter that stands for many passes: the number of this pass
    counts_elements: bool = False  # a tensor's numel()


NONE = Const(None)
YES = Const(True)
NO = Const(False)
MISSING = Value()  # a name or key that is not bound on these runs


@dataclass(eq=False, slots=True)
class Unknown(Value):
    """Anything, or anything of one `kind`. It learns from how the program uses it."""

    symbol: Symbol
    kind: str = ""  # "int", "float", "str", "array" (numpy) or "tensor"
    offset: int = 0  # the value is symbol + offset, so that `i + 1 == n` can be decided
    least: float | None = None
    varying: int = 0
    members: dict[Hashable, Value] = field(default_factory=dict)  # attributes and items
    owner: Value | None = None  # what it is an attribute of
    name: str = ""  # the name of that attribute
    made_at: Site | None = None  # the call that returned it
    blind_spot: BlindSpot | None = None  # why it is unknown
    from_caller: bool = False  # it comes from an argument that no caller in sight has passed
    lookup: Callable[[Call], Value | None] | None = None  # a costly way to learn what is being called
    found: Value | None = None  # what `lookup` returned
    is_layer: bool = False  # it has been called with a tensor
    is_optimizer: bool = False  # it has had its gradients cleared
    is_data: bool = False  # it comes out of a DataLoader, so it does not require grad
    shape: Shape = ANY  # if it turns out to be a tensor
    exact_dtype: str = field(default="", kw_only=True)  # of an array
    tensor: Tensor | None = None  # the tensor that it is, if it is one
    weights: Tensor | None = None  # one stand-in for all its parameters, if it is a module
    cut: Cut | None = None  # where it was read out of the graph
    counts_elements: bool = False  # a tensor's numel()
    is_setting: bool = False  # it comes from settings or a constructor argument, so is likely a number
    sources: tuple[Symbol, ...] = ()  # the options that a text with a default was computed from

    @property
    def is_number(self) -> bool:
        return self.kind in ("int", "float")


@dataclass(eq=False, slots=True)
class Choice(Value):
    """Different values on different runs. The guards are disjoint, and no option is a Choice."""

    options: list[tuple[Guard, Value]]


@dataclass(eq=False, slots=True)
class Seq(Value):
    """A list, tuple or set. Each item is there on the runs of its guard."""

    kind: str
    items: list[tuple[Guard, Value]]
    born: Guard = TRUE
    gap: tuple[int, int] | None = None  # between these indices, any number of items is missing
    length: Value | None = None  # known even though there is a gap
    uniform: bool = False  # the items are alike, so a loop may skip the middle ones
    made: int = 0  # the interpreter step at which it was made

    @property
    def values(self) -> list[Value]:
        return [value for _, value in self.items]

    def open(self) -> None:
        """Note that unknown items may follow those so far."""
        self.gap = (self.gap[0] if self.gap else len(self.items), len(self.items))
        self.length = None


@dataclass(eq=False, slots=True)
class Dict(Value):
    entries: dict[Hashable, Value] = field(default_factory=dict)
    keys: dict[Hashable, Value] = field(default_factory=dict)
    born: Guard = TRUE
    is_open: bool = False  # it may have further keys
    is_registry: bool = False  # made at import, so other imports may add to it
    factory: Value | None = None


@dataclass(eq=False, slots=True)
class Slice(Value):
    start: Value
    stop: Value
    step: Value


@dataclass(eq=False, slots=True)
class Scope:
    file: SourceFile
    parent: Scope | None = None
    born: Guard = TRUE
    names: dict[Hashable, Value] = field(default_factory=dict)
    outer_names: dict[str, Scope] = field(default_factory=dict)  # global and nonlocal
    star_imports: list[Value] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Function(Value):
    node: FunctionNode
    scope: Scope
    defaults: dict[str, Value]
    owner: Class | None = None
    attributes: dict[Hashable, Value] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @property
    def definition(self) -> Site:
        return Site(self.scope.file, self.node)


@dataclass(eq=False, slots=True)
class Native(Value):
    """A built-in or library function that gradsight models as `handler(interpreter, call)`."""

    name: str
    handler: Callable[[Any, Call], Value]
    spreads: bool = True  # call it once for each option of an argument that is a Choice


@dataclass(eq=False, slots=True)
class Bound(Value):
    """A method with its receiver, or a partial application."""

    function: Value
    args: tuple[Value, ...]
    kwargs: dict[str, Value] | None = None


@dataclass(eq=False, slots=True)
class Descriptor(Value):
    kind: str  # "property", "cached_property", "staticmethod" or "classmethod"
    function: Value
    setter: Value | None = None


@dataclass(eq=False, slots=True)
class Class(Value):
    name: str
    ancestors: list[Class] = field(default_factory=list)  # in resolution order, without itself
    attributes: dict[Hashable, Value] = field(default_factory=dict)
    site: Site | None = None  # None for a built-in or library class
    opaque: bool = False  # it has a base that is out of sight
    construct: Native | None = None  # used where calling the class gives no `Instance`
    payload_kind: str = ""  # "list", "tuple" or "dict", for a class that acts as one
    is_frozen: bool = False  # its instances refuse assignments
    fields: dict[str, Value] = field(default_factory=dict)  # annotated names, with their defaults
    born: Guard = TRUE

    @property
    def order(self) -> list[Class]:
        return [self, *self.ancestors]

    @property
    def sites(self) -> list[Site]:
        """The definitions of the class and of its ancestors, where those are in sight."""
        return [base.site for base in self.order if base.site]

    def derives_from(self, other: Class) -> bool:
        return other is self or other in self.ancestors

    def find(self, name: str) -> Value | None:
        if name in self.attributes:
            return self.attributes[name]
        for base in self.ancestors:
            if name in base.attributes:
                return base.attributes[name]
        return None


@dataclass(eq=False, slots=True)
class Instance(Value):
    cls: Class
    born: Guard = TRUE
    site: Site | None = None
    attributes: dict[Hashable, Value] = field(default_factory=dict)
    payload: Seq | Dict | None = None
    namespace: Dict | None = None  # a dict that has been made its `__dict__`
    state: Any = None  # private data of the code that models its library class
    is_stand_in: bool = False  # no code in sight builds it
    symbol: Symbol | None = None  # stands for what is unknown about it
    returned: list[Snapshot] = field(default_factory=list)  # by calls to it, for hover


@dataclass(eq=False, slots=True)
class Super(Value):
    after: Class
    receiver: Value


@dataclass(eq=False, slots=True)
class External(Value):
    """A name in a package that is not interpreted, such as `os.path.join`."""

    dotted: str


@dataclass(eq=False, slots=True)
class Call:
    args: list[Value]
    kwargs: dict[str, Value] = field(default_factory=dict)
    more_args: bool = False  # an unknown *args follows
    more_kwargs: bool = False

    def get(self, position: int | None, *names: str) -> Value | None:
        if position is not None and position < len(self.args):
            return self.args[position]
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return None

    def with_args(self, *args: Value) -> Call:
        return Call(list(args), self.kwargs, self.more_args, self.more_kwargs)

    @property
    def rest(self) -> Call:
        """The call without its receiver."""
        return Call(self.args[1:], self.kwargs, self.more_args, self.more_kwargs)

    @property
    def values(self) -> list[Value]:
        return [*self.args, *self.kwargs.values()]


def sequence(kind: str, values: list[Value] | tuple[Value, ...], born: Guard = TRUE) -> Seq:
    return Seq(kind, [(TRUE, value) for value in values], born)


def pack(*values: Value) -> Seq:
    return sequence("tuple", values)


def constant(value: Value | None, otherwise: Any = None) -> Any:
    return value.value if type(value) is Const else otherwise


def integer(value: Value | None) -> int | None:
    return value.value if type(value) is Const and type(value.value) is int else None


def is_integer(value: Value | None) -> bool:
    if type(value) is Const:
        return type(value.value) is int
    return type(value) is Unknown and value.kind == "int"


def is_none(value: Value | None) -> bool:
    """Whether an argument is left out or None."""
    return value is None or (type(value) is Const and value.value is None)


def is_number(value: Value | None) -> bool:
    if type(value) is Unknown:
        return value.is_number
    return type(value) is Const and isinstance(value.value, (int, float))


def key_of(value: Value) -> Hashable:
    """What makes two values the same key of a dict, or the same argument of an unknown function."""
    if type(value) is Const:
        return ("const", value.value)
    if type(value) is Unknown:
        return (value.symbol, value.offset)
    if type(value) is External:
        return value.dotted
    if type(value) is Seq and value.kind == "tuple" and len(value.items) < 8:
        return tuple(item if isinstance(item, Seq) else key_of(item) for item in value.values)
    return value
