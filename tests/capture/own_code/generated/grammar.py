"""A Hypothesis strategy for the source of a model: statements, variables and functions."""

import ast
import re
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from tests.capture.own_code.generated.expressions import (
    AFTER_ROUNDS,
    BEFORE_ROUNDS,
    EDITS,
    FIRST,
    LEAVES,
    ROUND_TESTS,
    ROUND_WRITES,
    RULES,
    STARTS,
    WRITES,
)

# Roughly the most statements and branches, and the depth of expressions. Many programs are short,
# because in a long one a refusal hides the faults in the rest of it.
LENGTHS = [(3, (2, 1, 2)), (2, (3, 1, 3)), (3, (4, 2, 2)), (2, (6, 3, 3))]

KINDS = [(6, "whole"), (5, "real"), (2, "flag"), (1, "rows"), (2, "maybe"), (2, "vector")]
# Where a variable lives, and how the code spells it. A "carried" one is not reset for each image.
HOMES = [
    (40, ("local", "{}")),
    (8, ("table", 'table["{}"]')),
    (4, ("items", "items[{index}]")),
    (5, ("notes", "notes.{}")),
    (4, ("record", "record.{}")),
    (3, ("slotted", "slotted.{}")),
    (4, ("self", "self.{}")),
    (3, ("module", 'SHARED["{}"]')),
    (1, ("carried", "self.{}")),
]
HOLDERS = ("table", "items", "notes", "record", "slotted")
# A loop's variable, its values, and the constants in its body that it replaces.
LOOPS = [
    (1, ("level", "(0.8, 0.5)", r"(?<=scores > )0\.\d+")),
    (1, ("label", "range(2)", r"(?<=classes == )\d")),
]
IMPORTS = {
    "math.": "import math",
    "@dataclass": "from dataclasses import dataclass",
    "SimpleNamespace": "from types import SimpleNamespace",
    "torch.": "import torch",
    "Stub": "from tests.capture.own_code.generated.stub import Stub",
}


@dataclass(frozen=True)
class Variable:
    name: str
    kind: str
    home: str
    code: str
    first: str


@dataclass(frozen=True)
class Scope:
    """What the code at one point may do."""

    function: str = "finish"  # or "method" or "closure"
    returns: str = "result"
    in_loop: bool = False
    may_raise: bool = False
    nesting: int = 0
    rebound: set = field(default_factory=set)


def indented(lines):
    return ["    " + line for line in lines or ["pass"]]


def leaves(lines):
    return bool(lines) and lines[-1].startswith(("return", "raise", "break", "continue"))


class Writer:
    """Writes one program. Every variable is set at the top, so any side may write to it."""

    def __init__(self, draw):
        self.draw, self.scope = draw, Scope()
        self.variables, self.methods, self.closures = [], [], []
        self.statements, self.branches, self.depth = self.pick(LENGTHS)
        self.loops = 0  # over rows
        self.has_rows = False  # whether `found` is known not to be empty here

    def pick(self, weighted):
        return self.draw(st.sampled_from([one for weight, one in weighted for _ in range(weight)]))

    def as_one(self, write):
        """Groups the draws of `write`, so that the shrinker can drop or simplify them together."""
        return self.draw(st.builds(write))

    def within(self, write, **changes):
        outer, self.scope = self.scope, replace(self.scope, **changes)
        written = write()
        self.scope = outer
        return written

    # Expressions

    def fill(self, template):
        return re.sub(r"<(\w+)>", lambda hole: self.expression(hole[1]), template)

    def expression(self, name):
        if name.startswith("read_"):
            return self.read(name.removeprefix("read_"))
        if name not in RULES and name not in LEAVES:
            return getattr(self, name)()
        rules = ({**LEAVES, **RULES} if self.depth > 1 else {**RULES, **LEAVES})[name]
        self.depth -= 1
        code = self.as_one(lambda: self.fill(self.pick(rules)))
        self.depth += 1
        return code

    def visible(self, *kinds):
        hidden = "local" if self.scope.function == "method" else None
        return [one for one in self.variables if one.kind in kinds and one.home != hidden]

    def read(self, kind):
        known = self.visible(kind, "maybe" if kind == "rows" else kind)
        if not known:
            return self.fill(LEAVES[kind][0][1])
        one = self.draw(st.sampled_from(known))
        return f"(found if {one.code} is None else {one.code})" if one.kind == "maybe" else one.code

    def is_none(self):
        known = self.visible("maybe")
        return f"{known[-1].code} is None" if known else self.fill("<empty>")

    def statistic(self):
        return self.fill(
            "float(<summary>)" if self.has_rows else "(float(<summary>) if <some> else 0.0)"
        )

    def result(self):
        """Every variable so far goes into the outputs."""
        rows, whole, real = "found", [], []
        for one in self.variables:
            if one.kind == "maybe":
                rows = self.pick([(1, rows), (1, f"{rows}[:2]")])
                rows = f"({rows} if {one.code} is None else {one.code})"
            elif one.kind in ("whole", "flag"):
                whole.append(one.code)
            elif one.kind == "rows":
                real.append(f"float({one.code}.scores.sum())")
            else:
                real.append(f"float({one.code}.sum())" if one.kind == "vector" else one.code)
        # Unequal weights, or two faults could cancel.
        sums = [
            " + ".join(f"{2 * n + 1} * {term}" if n else term for n, term in enumerate(terms))
            for terms in (whole, real)
        ]
        return f"{rows}, {sums[0] or 0}, {sums[1] or 0.0}"

    # Statements

    def block(self, most=2):
        lines = []
        for _ in range(most):
            if not lines or (self.statements > 0 and not leaves(lines)):
                lines.extend(self.as_one(lambda: self.statement(needed=not lines)))
        return lines

    def nested(self, **changes):
        return self.within(self.block, nesting=self.scope.nesting + 1, **changes)

    def statement(self, needed):
        scope = self.scope
        inner, room = scope.nesting > 0, self.branches > 0 and self.statements > 0
        write = self.pick(
            [
                (1 if needed else 25 if inner else 8, list),
                (18 if inner else 10, self.assign),
                (6 if inner else 3, self.edit),
                (7 if inner else 3, self.select),
                (room * (6 if inner else 24), self.branch),
                (room * (not inner) * 3, self.guard),
                (room * (12 if scope.in_loop or scope.may_raise else 3), self.leave_if),
                (room * (not scope.in_loop) * (1 if inner else 3), self.loop),
                (room * (1 if inner else 7), self.loop_over_rows),
                (room * (not inner) * 2, self.attempt),
                ((scope.function == "finish") * (2 if inner else 4), self.call),
            ]
        )
        self.statements -= write is not list
        return write()

    def variable(self, kind):
        known = self.visible(kind)
        if known and self.pick([(1, True), (1, False)]):
            return self.draw(st.sampled_from(known))
        home, spelling = self.pick(HOMES[self.scope.function == "method" :])
        if home == "carried" and kind not in ("whole", "real", "flag"):
            home = "self"
        name = f"{kind}{len(self.variables)}"
        code = spelling.format(name, index=sum(one.home == home for one in self.variables))
        first = self.fill(FIRST[kind][0][1] if home == "carried" else self.pick(FIRST[kind]))
        self.variables.append(Variable(name, kind, home, code, first))
        return self.variables[-1]

    def assign(self):
        one = self.variable(self.pick(KINDS))
        if one.home == "local":
            self.scope.rebound.add(one.name)
        # A carried value that fed on itself would overflow.
        write = WRITES[one.kind][0][1] if one.home == "carried" else self.pick(WRITES[one.kind])
        return [self.fill(write).replace("@", one.code)]

    def edit(self):
        return [self.fill(self.pick(EDITS))]

    def select(self):
        return self.rebind(self.fill("<rows>"))

    def rebind(self, rows):
        self.has_rows = False
        self.scope.rebound.add("found")
        return [f"found = {rows}"]

    def branch(self):
        self.branches -= 1
        before, kind = self.has_rows, self.pick([(8, "<test>"), (1, "<some>")])
        lines = [self.fill(f"if {kind}:")]
        self.has_rows |= kind == "<some>"
        lines += indented(self.nested())
        after, self.has_rows = self.has_rows, before
        ending = self.pick([(6, None), (3, "else"), (self.branches > 0, "elif")])
        if ending == "elif":
            first, *rest = self.branch()
            lines += ["el" + first, *rest]
        elif ending == "else" and (other := self.nested()):
            lines += ["else:", *indented(other)]
        self.has_rows &= after
        return lines

    def returned(self):
        return "return " + self.fill(f"<{self.scope.returns}>")

    def guard(self):
        self.branches -= 1
        lines = [self.fill("if <empty>:"), *indented([self.returned()])]
        self.has_rows = True
        return lines

    def leave_if(self):
        self.branches -= 1
        scope, test, before = self.scope, self.fill("if <test>:"), self.has_rows
        lines = self.nested() if self.pick([(2, False), (1, True)]) else []
        way = self.pick(
            [
                (2, None),
                (3 * scope.in_loop, "continue"),
                (1 * scope.in_loop, "break"),
                (6 * scope.may_raise, 'raise ValueError("unusable")'),
            ]
        )
        lines.append(way or self.returned())
        self.has_rows = before
        return [test, *indented(lines)]

    def loop(self):
        self.has_rows = False
        name, values, hole = self.pick(LOOPS)
        body = [re.sub(hole, name, line) for line in self.nested(in_loop=True)]
        self.has_rows = False
        return [f"for {name} in {values}:", *indented(body)]

    def loop_over_rows(self):
        self.branches -= 1
        self.loops += 1
        start, *first = map(self.fill, self.pick(STARTS))
        body = [line for _ in range(self.pick([(1, 1), (2, 2), (1, 3)])) for line in self.step()]
        result = self.variable("whole")
        self.scope.rebound.update([result.name] * (result.home == "local"))
        last = f"{result.code} = ({result.code} + {self.fill(self.pick(AFTER_ROUNDS))}) % 101"
        lines = [BEFORE_ROUNDS, start, *first, *indented(body), last]
        return [line.replace("#", str(self.loops)) for line in lines]

    def step(self):
        """Of a loop over rows."""
        kind = self.pick([(2, "whole"), (2, "real"), (1, "flag"), (1, "vector"), (7, None)])
        line = self.fill(self.pick(ROUND_WRITES[kind]))
        if kind is not None:
            one = self.variable(kind)
            self.scope.rebound.update([one.name] * (one.home == "local"))
            line = line.replace("@", one.code)
        way = self.pick([(5, None), (3, [line]), (2, ["continue"]), (1, [line, "break"])])
        if way is None:
            return [line]
        return [
            self.fill(f"if {self.pick(ROUND_TESTS)}:"),
            *indented(way),
            *[line] * (line not in way),
        ]

    def attempt(self):
        body = self.nested(may_raise=True)
        if not any("raise" in line for line in body) and self.pick([(1, False), (3, True)]):
            body += [self.fill("if <test>:"), '    raise ValueError("unusable")']
            self.branches -= 1
        self.has_rows = False
        lines = ["try:", *indented(body), "except ValueError:", *indented(self.nested())]
        self.has_rows = False
        if self.pick([(2, False), (1, True)]):
            lines += ["finally:", *indented(self.pick([(1, self.assign), (1, self.edit)])())]
        return lines

    def call(self):
        """Defines a method or a closure, and calls it."""
        function = self.pick([(2, "method"), (1, "closure")])
        returns, rebound = self.pick([(2, "rows"), (1, "whole"), (1, "real")]), set()
        body = self.within(
            lambda: [*self.block(), self.returned()],
            function=function,
            returns=returns,
            in_loop=False,
            rebound=rebound,
        )
        self.has_rows = False
        if function == "method":
            used = [name for name in HOLDERS if re.search(rf"\b{name}[.\[]", "\n".join(body))]
            name, given = f"step{len(self.methods)}", ", ".join(["found", "height", "width", *used])
            self.methods.append([f"def {name}(self, {given}):", *indented(body)])
            call = f"self.{name}({given})"
        else:
            call = f"inner{len(self.closures)}()"
            shared = [f"nonlocal {', '.join(sorted(rebound))}"] if rebound else []
            self.closures.append([f"def {call}:", *indented(shared + body)])
        if returns == "rows":
            return self.rebind(call)
        one = self.variable(returns)
        return [f"{one.code} = {call}" + " % 7" * (one.home == "carried")]

    # The file

    def declarations(self):
        """Lines for the module, for `__init__` and for the top of `finish`."""
        module, once, top = [], [], []
        for home in dict.fromkeys(one.home for one in self.variables):
            own = [one for one in self.variables if one.home == home]
            each = [f"{one.code} = {one.first}" for one in own]
            keywords = ", ".join(f"{one.name}={one.first}" for one in own)
            if home == "table":
                top += ["table = {" + ", ".join(f'"{v.name}": {v.first}' for v in own) + "}"]
            elif home == "items":
                top += [f"items = [{', '.join(one.first for one in own)}]"]
            elif home == "notes":
                top += [f"notes = SimpleNamespace({keywords})"]
            elif home == "record":
                fields = [f"{one.name}: object" for one in own]
                module += ["@dataclass", "class Record:", *indented(fields)]
                top += [f"record = Record({keywords})"]
            elif home == "slotted":
                module += ["class Slotted:", f"    __slots__ = {[one.name for one in own]}"]
                top += ["slotted = Slotted()", *each]
            elif home == "carried":
                once += each
            else:
                module += ["SHARED = {}"] * (home == "module")
                top += each
        return module, once, top

    def program(self):
        body = [*self.block(most=4), self.returned()]
        module, once, top = self.declarations()
        members = ["def __init__(self):", *indented(["super().__init__()", *once])] if once else []
        members += [line for method in self.methods for line in method]
        top += [line for closure in self.closures for line in closure]
        members += ["def finish(self, found, height, width):", *indented(top + body)]
        code = "\n".join([*module, "class Program(Stub):", *indented(members)])
        imports = [line for sign, line in IMPORTS.items() if sign in code]
        # Unparsing drops the parentheses that are not needed.
        return ast.unparse(ast.parse("\n".join([*imports, code]))) + "\n"


@st.composite
def programs(draw):
    """The source of a module whose class `Program` is a `Stub`."""
    return Writer(draw).program()
