"""Programs that would take a naive analysis all the time, memory or stack there is."""


def each(template, count):
    return "".join(template.format(i=i, j=i + 1) for i in range(count))


def nested(header, count):
    return "".join(" " * i + header.format(i=i) + "\n" for i in range(count)) + " " * count


# Beyond a stated limit, with words of the refusal.
REFUSED = {
    "30 MB": ("z = 1\n" * 5_000_000, "larger than 4 MB"),
    "5,000 brackets": ("z = " + "(" * 5_000 + ")" * 5_000, "brackets are nested more than 200 deep"),
    "5,000 open brackets": ("z = " + "[{(" * 1_700, "brackets are nested more than 200 deep"),
    "sum of 50,000 terms": ("z = " + "x + " * 50_000 + "x", "more than 1,000 deep"),
    "sum of 490,000 terms": ("z = " + "x+" * 490_000 + "x", "more than 1,000 deep"),
    "sum over 100,000 lines": ("z = (x\n" + "+ f(x, 1)\n" * 100_000 + ")", "more than 1,000 deep"),
    "sum in an f-string": ("z = f'{" + "x+" * 200_000 + "x}'", "more than 1,000 deep"),
    "sum of 1,100 terms": ("z = " + "x + " * 1_100 + "x", "more than 1,000 deep"),
    "50,000 method calls": ("z = x" + ".relu()" * 50_000, "more than 1,000 deep"),
    "50,000 signs": ("z = " + "-" * 50_000 + "x", "more than 1,000 deep"),
    "50,000 powers": ("z = " + "2 ** " * 50_000 + "2", "more than 1,000 deep"),
    "50,000 lambdas": ("z = " + "lambda: " * 50_000 + "x", "more than 1,000 deep"),
    "50,000 conditionals": ("z = " + "x if a else " * 50_000 + "x", "more than 1,000 deep"),
    "50,000 elifs": ("if a: pass\n" + each("elif a == {i}: z = {i}\n", 50_000), "more than 1,000 deep"),
    "200 blocks": (nested("if a:", 200) + "pass", "blocks are nested more than 99 deep"),
    "200 blocks after a slip": ("z = = 1\n" + nested("if a:", 200) + "pass", "more than 99 deep"),
    "4 MB of statements": ("z;" * 1_990_000 + "z", "more than 1,000,000 tokens"),
    "4 MB of lines": ("z\n" * 1_990_000, "more than 1,000,000 tokens"),
    "4 MB of data": ("z = [" + "1," * 1_990_000 + "]", "more than 1,000,000 tokens"),
    "NUL bytes": ("z = 1\n\0\0\0\n", "NUL byte"),
    "all broken": ("z = = 1\n" * 100_000, "more than 500 statements"),
    "all open strings": ("z = 'a\n" * 100_000, "more than 500 statements"),
}

# Within the limits on the text. A bug that follows them is found, unless the steps run out first.
SURVIVED = {
    "power tower": "z = 9 ** 9 ** 9 ** 9",
    "power function": "z = pow(9, pow(9, 9)); z = pow(9, 9 ** 18, 7); z = 9.0 ** 9 ** 9",
    "power of a huge literal": "z = 0x" + "f" * 500_000 + " ** 64",
    "huge literal": "z = 0x"
    + "f" * 100_000
    + "\nstr(z); f'{z}'; '%d' % z; z in 'a'; float(z); torch.zeros(z).backward\n",
    "huge literal as a size": "torch.zeros(0x" + "f" * 10_000 + ", requires_grad=True).backward()",
    "squaring": "z = 3\n" + "z = z * z\n" * 100,
    "shift": "z = 1 << 10 ** 12; z = 1 << (1 << 60)",
    "huge list": "z = [0] * 10 ** 12; z = [[0] * 10 ** 6] * 10 ** 6; z *= 10 ** 12",
    "huge empty list": "z = [] * 10 ** 12; z = () * 10 ** 12",
    "huge string": "z = 'a' * 10 ** 12; z = 10 ** 12 * b'a'",
    "huge range": (
        "z = list(range(10 ** 18)); sum(range(10 ** 18)); [i for i in range(10 ** 18)]; z[::10 ** 17]"
    ),
    "format widths": (
        "'%1000000000000d' % 1; '{:1000000000000}'.format(1); "
        "f'{1:1000000000000}'; format(1, '1000000000000')\n"
        "'a'.ljust(10 ** 12); 'a'.zfill(10 ** 12); '\\t'.expandtabs(10 ** 9); "
        "bytes(10 ** 12); '%.*f' % (10 ** 9, 1.0)"
    ),
    "round": "round(1, -10 ** 9); round(1e308); int(1e308) ** 64; int('9' * 10 ** 6); round(float('inf'))",
    "doubled string": "z = 'a'\n" + "z = z + z\n" * 100,
    "doubled bytes": "z = b'a'\n" + "z = z + z\n" * 100,
    "doubled by %": "z = 'a'\n" + "z = (z + '%s') % z\n" * 100,
    "doubled by f-string": "z = 'a'\n" + "z = f'{z}{z}'\n" * 100,
    "doubled by repr": "z = b'\\\\'\n" + "z = str(z).encode()\n" * 100,
    "squared by replace": f"z = '{'a' * 100_000}'\nz.replace('a', z); z.replace('', z); z.join(z)",
    "squared by format": f"z = '{'{0}' * 100_000}'\nz.format(z)",
    "doubled list": "z = [x]\n" + "z = z + z\n" * 100 + "z += z\nz.extend(z)\n" * 100,
    "doubled by star": "z = [x]\n" + "z = [*z, *z]\n" * 100,
    "doubled arguments": "def f(*a): return a\nz = (x,)\n" + "z = f(*z, *z)\n" * 100,
    "doubled tuple": "z = (x,)\n"
    + "z = (z, z)\n" * 100
    + "{z: 1}[z]; z == z; f(z); isinstance(x, z); torch.tensor(z)",
    "doubled tuple of types": "z = (int,)\n" + "z = (z, z)\n" * 100 + "isinstance(x, z)",
    "doubled nested list": "z = [1.0]\n"
    + "z = [z, z]\n" * 100
    + "torch.tensor(z); copy.deepcopy(z); np.array(z)",
    "doubled dict": "z = {'a': x}\n"
    + "z = {'a': z, 'b': z}\n" * 100
    + "copy.deepcopy(z); nn.DataParallel(model)(z)",
    "doubled partial": "z = functools.partial(f, x)\n" + "z = functools.partial(z, z, z)\n" * 100 + "z()",
    "doubled graph": "z = model(x)\n" + "z = z + z\n" * 500 + "z.sum().backward()",
    "doubled loss": "z = F.cross_entropy(model(x), y)\n" + "z = z + z\n" * 500 + "z.backward()",
    "doubled size": "z = x\n"
    + "z = torch.cat([z, z]); z = torch.kron(z, z).flatten().repeat(len(z))\n" * 100,
    "doubled symbolic size": "z = torch.randn(n, m)\n" + "z = torch.outer(z.flatten(), z.flatten())\n" * 100,
    "doubled rank": "z = x\n" + "z = torch.zeros(z.shape + z.shape)\n" * 100,
    "doubled module": "z = nn.Linear(4, 4)\n"
    + "z = nn.Sequential(z, z)\n" * 60
    + "z(x); z.parameters(); z.eval(); copy.deepcopy(z)",
    "doubled bases": "class C0: pass\n" + each("class A{i}(C{i}): pass\nclass C{j}(A{i}, C{i}): pass\n", 200),
    "huge tensors": (
        "z = torch.zeros(10 ** 12, 10 ** 12); list(z); z.unbind(); "
        "z.split(1); z.chunk(10 ** 12); z.tolist()\n"
        "z.unsqueeze(10 ** 12); z.tensor_split(10 ** 12); a, *b = z; z.flatten(0, 10 ** 12); z.sum(10 ** 12)"
    ),
    "huge layers": (
        "nn.LSTM(4, 4, 10 ** 12)(x); nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 1), 10 ** 12)(x)\n"
        "nn.ModuleList([model] * 10 ** 12); nn.DataParallel(model, range(10 ** 12))(x); "
        "nn.Sequential(model) * 10 ** 12"
    ),
    "huge itertools": (
        "list(itertools.repeat(1, 10 ** 12)); list(itertools.product(range(30), repeat=30))\n"
        "list(itertools.product(*[range(30)] * 30)); list(itertools.count()); itertools.islice(a, 10 ** 12)"
    ),
    "huge maths": (
        "math.factorial(10 ** 9); math.comb(10 ** 9, 10 ** 8); math.perm(10 ** 9); "
        "math.pow(9, 9 ** 9); math.prod([2 ** 60] * 30)"
    ),
    "recursion": "def f(a): return f(a) + f(a)\nf(x)",
    "mutual recursion": each("def f{i}(a): return f{j}(a) + f0(a)\n", 60) + "f0(x)",
    "calls that double": each("def f{i}(a): return f{j}(a) + f{j}(a)\n", 60)
    + "def f60(a): return a\nf0(model(x))",
    "generators that double": each("def f{i}():\n yield from f{j}()\n yield from f{j}()\n", 60)
    + "list(f0())",
    "1,000 calls deep": each("def f{i}(a): return f{j}(a)\n", 1_000) + "f0(x)",
    "recursive attributes": (
        "class A:\n def __getattr__(s, n): return s.a + s.b\n def __call__(s): return s() + s()\nA().z()"
    ),
    "a class that calls itself": "class A: pass\nA.__call__ = A()\nA()()",
    "containers that hold themselves": (
        "z = []; z.append(z); z == [z]; torch.tensor(z); copy.deepcopy(z); torch.stack(z)"
    ),
    "a module that holds itself": "z = nn.Sequential(); z.append(z); z.parameters(); z.eval(); z(x)",
    "import cycles": "import ring_0\nfrom ring_0 import *\nring_0.name(x); name(x); nowhere(x)",
    "endless loops": "def f():\n while True: yield 1\nlist(f())\nwhile a: pass",
    "19 loops deep": nested("for i{i} in range(30):", 19) + "z = model(x)",
    "19 loops deep in a comprehension": "z = [x " + each("for i{i} in range(30) ", 19) + "]",
    "90 blocks": nested("if a{i}:", 90) + "z = model(x)",
    "190 brackets": "z = " + "[" * 190 + "x" + "]" * 190,
    "190 brackets and a slip": "z = " + "{(" * 95 + "x y:" + ")}" * 95,
    "sum of 990 terms": "z = " + "x + " * 990 + "x",
    "490 method calls": "z = model(x)" + ".relu()" * 490,
    "990 elifs": "if a: pass\n" + each("elif a == {i}: z = {i}\n", 990),
    "990 conditionals": "z = " + each("x if a{i} else ", 990) + "x",
    "5,000 cases": "match a:\n" + each(" case {i}: z = {i}\n", 5_000),
    "50,000 ors": "z = " + each("a{i} or ", 50_000) + "x",
    "50,000 ands in a test": "if " + each("a{i} and ", 50_000) + "x: pass",
    "50,000 comparisons": "z = " + each("a{i} < ", 50_000) + "x",
    "5,000 context managers": "with " + each("a{i}, ", 5_000) + "b: pass",
    "5,000 decorators": "def d(f): return lambda: f()\n" + "@d\n" * 5_000 + "def f(): pass\nf()",
    "wide branching": "z = model(x)\n"
    + each("if a{i}: z = z.relu()\nelse: z = z * 2\n", 2_000)
    + "z.sum().backward()",
    "tangled conditions": each("if a{i}: pass\n", 60) + "z = 0\n" + each("if a{i} != b{i}: z = not z\n", 60),
    "5,000 thresholds": each("if a > {i}: z = {i}\n", 5_000),
    "5,000 names compared": each("if a == 'n{i}': z = {i}\n", 5_000),
    "50,000 parameters": "def f(" + each("a{i}, ", 50_000) + "): pass\n" + "f()\n" * 2_000,
    "50,000 targets": each("a{i}, ", 50_000) + "b = z",
    "long chain of views": "z = model(x)\n" + "z = z[:]\n" * 10_000 + "z += 1\nz.sum().backward()",
    "long chain of operations": "z = model(x)\n" + "z = z.relu()\n" * 10_000 + "z.sum().backward()",
    "5,000 writes": "z = model(x)\n" + "w = z * z; z += 1\n" * 5_000 + "w.sum().backward()",
    "2,000 training steps": (
        "optimizer.zero_grad(); loss = F.cross_entropy(model(x), y); loss.backward(); optimizer.step()\n"
    )
    * 2_000,
    "2,000 findings": "model(x).backward()\n" * 2_000,
    "5,000 functions": each("def f{i}(loss): loss.backward()\n", 5_000),
    "5,000 subclasses": "class C0(nn.Module): pass\n"
    + each("class C{j}(C{i}):\n def forward(s, a): return a\n", 5_000),
    "4 MB string": "z = '" + "a" * 3_900_000 + "'; z.split('a'); z.lower(); int(z); [c for c in z]",
    "190 open brackets above 1 MB": "z = f(\n" * 190
    + "z = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]\n" * 20_000,
    "a broken line of 1 MB": "z = " + "f'{ \\\" a " * 100_000,
    "broken lines in deep blocks": nested("if a", 90) + ("z = 1\n" + " " * 90) * 20_000 + "pass",
    "open triple quotes": "z = 1\n" + "\\'''\n" * 400 + "# padding\n" * 200_000,
}


def layer(line):
    """Nothing calls it, so each method gets stand-in arguments."""
    body = f"        z = self.inner(a)\n        {line}\n        z += 1\n        return z\n"
    return f"class Layer(nn.Module):\n    def forward(self, a):\n{body}    def other(self, a):\n{body}"


LAYERS = {
    "long name": layer("z = " + "a" * 200_000),
    "long gap": layer("z = [" + " " * 200_000 + "]"),
    "long indent": layer("z = [\n" + " " * 200_000 + "a]"),
    "long tuple": layer("a, " * 50_000),
    "long f-string": layer("z = f'{a}" + ("a." * 900 + "=") * 100 + "'"),
    "many attributes": layer("self.a = 1; " * 20_000),
    "many weights": layer("z = " + "self.weight[0], " * 20_000),
    "many tests": layer("z = f'{a}" + ("if a[" * 900 + "]" * 900 + "=") * 40 + "'"),
    "many layers": layer("z = f'{a}" + "LUut" * 20_000 + ".a_b," * 20_000 + "', g(True)"),
    "990 elifs in a layer": layer("if a: pass\n" + each("        elif a == {i}: z = self.f(a)\n", 990)),
    "a chain of 3,000 functions": each("def f{i}(a): return f{j}(a)\n", 3_000),
    "a chain of 3,000 layers": "class C0(nn.Module): pass\n"
    + each("class C{j}(C{i}):\n def forward(s, a): return C{i}()(a)\n", 3_000),
}

# These use up the steps or the stack, and the file is refused from their line on.
CUT_SHORT = {
    *("doubled tuple", "doubled tuple of types", "doubled module", "wide branching", "5,000 cases"),
    *("a class that calls itself", "a module that holds itself", "5,000 context managers"),
    *("19 loops deep", "19 loops deep in a comprehension", "190 open brackets above 1 MB"),
    *("50,000 ors", "50,000 ands in a test", "50,000 comparisons"),
}
# These take about a second or more, and are left to the thorough run.
COSTLY = {
    *("all broken", "doubled module", "mutual recursion", "generators that double", "wide branching"),
    *("19 loops deep", "19 loops deep in a comprehension", "50,000 ands in a test", "50,000 comparisons"),
    *("5,000 thresholds", "5,000 names compared", "50,000 parameters", "long chain of operations"),
    *("5,000 writes", "2,000 training steps", "2,000 findings", "5,000 functions", "5,000 subclasses"),
    *("190 open brackets above 1 MB", "broken lines in deep blocks", "open triple quotes", "long tuple"),
    *("many attributes", "many weights", "990 elifs in a layer", "long chain of views", "50,000 targets"),
    *("a chain of 3,000 functions", "a chain of 3,000 layers", "4 MB of lines", "4 MB of statements"),
}
