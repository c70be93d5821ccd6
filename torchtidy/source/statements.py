"""From a frame or a site to its statement, the expression that runs an op, and the loops around it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torchtidy.source.parsed import SourceFile, own_lines, own_nodes, source_of
from torchtidy.source.places import Frame, Site

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Loop = ast.For | ast.AsyncFor | ast.While | ast.comprehension

_OPERATORS: dict[str, tuple[type[ast.AST], ...]] = {
    "add": (ast.Add,),
    "sub": (ast.Sub,),
    "rsub": (ast.Sub,),
    "mul": (ast.Mult, ast.Div),  # `2 / x` is a reciprocal and a product
    "div": (ast.Div,),
    "floor_divide": (ast.FloorDiv,),
    "remainder": (ast.Mod,),
    "pow": (ast.Pow,),
    "matmul": (ast.MatMult,),
    "neg": (ast.USub,),
}
_SUBSCRIPTS = frozenset({"select", "slice", "index", "index_put"})


@dataclass(frozen=True)
class Statement:
    """What runs at one line, however many lines it is wrapped over. Of a block, only its header."""

    source: SourceFile
    line: int

    @property
    def node(self) -> ast.stmt:
        """Where a line holds several, as in `for x in xs: f(x)`, the last."""
        return self.source.statements_on(self.line)[-1]

    @property
    def lines(self) -> range:
        return own_lines(self.node)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """All of its parts, outer ones first."""
        return [node for each in self.source.statements_on(self.line) for node in own_nodes(each)]

    @property
    def function(self) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        around = self.source.ancestors(self.node)
        return next(
            (each for each in around if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))), None
        )

    @property
    def previous(self) -> Statement | None:
        """The one above it in its block."""
        blocks = (value for _, value in ast.iter_fields(self.source.parents[self.node]))
        block = next(each for each in blocks if isinstance(each, list) and self.node in each)
        position = block.index(self.node)
        return Statement(self.source, block[position - 1].lineno) if position else None

    def calls(self, *names: str) -> list[ast.Call]:
        """Its calls of functions or methods with these names, or all of them."""
        calls = (node for node in self.nodes if isinstance(node, ast.Call))
        return [call for call in calls if not names or called_name(call) in names]

    def expressions(self, op_name: str) -> list[ast.AST]:
        """The calls, operators and subscripts that may run an op of this name, in place or not."""
        return [node for node in self.nodes if _may_run(node, op_name.rstrip("_"))]

    def expression(self, op_name: str) -> ast.AST | None:
        """The one that runs the op, where there is no doubt."""
        found = self.expressions(op_name)
        return found[0] if len(found) == 1 else None

    def loops(self, inner: ast.AST | None = None) -> list[Loop]:
        """The loops of its function that it lies in or heads, innermost first.

        Its own comprehensions count too: those around the expression `inner`, or else all.
        """
        own = self.nodes[::-1] if inner is None else [inner, *self.source.ancestors(inner)]
        found: list[Loop] = []
        for node in dict.fromkeys([*own, *self.source.ancestors(self.node)]):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                break
            found += [node] if isinstance(node, (ast.For, ast.AsyncFor, ast.While)) else []
            found += getattr(node, "generators", [])[::-1]
        return found


def statement_at(frame: Frame | None) -> Statement | None:
    """None without source, or where the file's line is not in the frame's function, as after an edit."""
    if frame is None or not (source := source_of(frame.file)).statements_on(frame.line):
        return None
    known = source.shared(_by_frame)
    if frame not in known:
        statement = Statement(source, frame.line)
        names = {getattr(node, "name", "") for node in (statement.node, *source.ancestors(statement.node))}
        known[frame] = statement if frame.function in names or not frame.function.isidentifier() else None
    return known[frame]


def _by_frame(source: SourceFile) -> dict[Frame, Statement | None]:
    return {}


def statement_of(site: Site) -> Statement | None:
    """The statement that a finding at this site points at. A saved trace does not know it."""
    return statement_at(site.statement) if site.exact else None


def place_of(site: Site) -> Frame | None:
    """The first line of the site's statement: a key that is the same however the code is wrapped."""
    frame, statement = site.statement, statement_of(site)
    if frame is None or statement is None:
        return frame
    # The lambdas of one statement, as in a table of functions, are places of their own.
    lambdas = [
        node for node in statement.nodes if isinstance(node, ast.Lambda) and frame.function == "<lambda>"
    ]
    starts = [node.lineno for node in lambdas if node.lineno <= frame.line <= (node.end_lineno or 0)]
    return frame._replace(line=max(starts, default=statement.lines[0]))


def loops_around(site: Site) -> Iterator[tuple[Frame, Loop]]:
    """The loops of every function on the stack, innermost first, each with that function's frame."""
    for frame in site.frames if site.exact else ():
        if statement := statement_at(frame):
            yield from ((frame, loop) for loop in statement.loops())


def called_name(call: ast.Call) -> str:
    """The `f` of `f(x)` and of `a.b.f(x)`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _may_run(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node).rstrip("_") in (name, name.removesuffix("_with_sizes"))
    if isinstance(node, (ast.BinOp, ast.AugAssign, ast.UnaryOp)):
        return isinstance(node.op, _OPERATORS.get(name, ()))
    return (
        name in _SUBSCRIPTS and isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") != "shape"
    )
