"""Guards against truth tables, and the tests of a symbol against each other."""

from itertools import permutations, product

from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.domain.choices import narrow, options
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Logic
from gradsight.domain.symbols import Symbol
from gradsight.domain.values import MISSING, Choice, Const

SEEDED = settings(derandomize=True, database=None, max_examples=150, deadline=None)
FORMULAS = st.recursive(
    st.sampled_from("abc"),
    lambda inner: (
        inner.map("~{}".format) | st.builds("({} {} {})".format, inner, st.sampled_from("&|"), inner)
    ),
    max_leaves=8,
)


def truth_table(formula):
    return [eval(formula, dict(zip("abc", bits, strict=True))) & 1 for bits in product((0, 1), repeat=3)]


@SEEDED
@given(FORMULAS, FORMULAS)
def test_guards_are_one_object_exactly_when_they_are_equivalent(left, right):
    logic = Logic()
    variables = {name: logic.variable() for name in "abc"}
    first, second = eval(left, dict(variables)), eval(right, dict(variables))
    assert (first is second) == (truth_table(left) == truth_table(right))
    assert (first is FALSE, first is TRUE) == (not any(truth_table(left)), all(truth_table(left)))


@SEEDED
@given(st.lists(st.integers(-3, 3), min_size=2, max_size=6, unique=True))
def test_thresholds_imply_each_other_in_whatever_order_they_are_met(bounds):
    symbol = Symbol(Logic(), whole=True)
    guards = {bound: symbol.exceeds(bound) for bound in bounds}
    for low, high in product(bounds, repeat=2):
        assert guards[high].implies(guards[low]) == (high >= low)


def test_a_value_equals_at_most_one_constant():
    symbol = Symbol(Logic())
    assert symbol.equals("mean") & symbol.equals("sum") is FALSE
    assert symbol.equals("mean") & symbol.is_none() is FALSE
    assert symbol.equals("mean").implies(symbol.is_truthy())


def test_pruning_frees_what_nothing_holds_and_keeps_equal_guards_identical():
    logic = Logic()
    a, b, c = (logic.variable() for _ in range(3))
    kept = a & ~b
    assert (kept | c) & ~(a & c)
    before = logic.size
    logic.prune()
    assert logic.size < before
    assert ~(~a | b) is kept


@SEEDED
@given(FORMULAS, FORMULAS)
def test_an_entry_is_charged_the_same_whatever_is_left_of_an_earlier_one(earlier, own):
    charges = set()
    for is_held in (True, False):
        logic = Logic()
        variables = {name: logic.variable() for name in "abc"}
        logic.start_entry()
        held = [eval(earlier, dict(variables))][:is_held]
        logic.start_entry()
        assert is_held or logic.size == len(variables)
        made = eval(own, dict(variables))
        charges.add(len(logic.nodes))
        assert all((guard is made) == (truth_table(earlier) == truth_table(own)) for guard in held)
    assert len(charges) == 1


@SEEDED
@given(FORMULAS, FORMULAS)
def test_a_guard_is_told_from_unsure_without_building_one(own, shared):
    logic = Logic()
    variables = {name: logic.variable() for name in "abc"}
    guard = eval(own, dict(variables)) & eval(shared, {"a": variables["a"], "b": ASSUMED, "c": UNSURE})
    assert guard.holds_beside_unsure() == bool(guard & ~UNSURE)


def test_the_size_of_a_guard_does_not_depend_on_the_order_of_the_questions():
    for bounds in permutations([10, 18, 19, 30]):
        logic, parity = Logic(), FALSE
        for _ in range(10):
            parity = logic.variable().select(~parity, parity)
        assert [parity.is_larger_than(bound) for bound in bounds] == [bound < 19 for bound in bounds]


@SEEDED
@given(FORMULAS, FORMULAS, FORMULAS)
def test_narrowing_keeps_exactly_the_options_that_can_occur(first, second, within):
    logic = Logic()
    variables = {name: logic.variable() for name in "abc"}
    one, two, runs = (eval(formula, dict(variables)) for formula in (first, second, within))
    parts = [(one, Const("one")), (~one & two, MISSING), (~one & ~two, Const("other"))]
    possible = [(guard & runs, value) for guard, value in parts if guard & runs]
    assert options(Choice(parts), runs) == possible
    left = [value for _, value in options(narrow(Choice(parts), runs))]
    assert left == ([value for _, value in possible if value is not MISSING] or [MISSING])
