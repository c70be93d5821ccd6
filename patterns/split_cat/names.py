"""What the user's source calls the tensors around a split or a join. No name is guessed."""

from __future__ import annotations

import ast
from collections.abc import Collection
from functools import lru_cache

from torchtidy.graph.ops import Op
from torchtidy.source.places import source_lines

from .neighbours import Join

_MODULES = ("torch", "th")


def assigned_name(op: Op) -> str | None:
    """What the op's result is assigned to, where the statement is just that."""
    statement = _statement(op)
    if isinstance(statement, ast.Assign) and _calls(statement, op) == [statement.value]:
        return ast.unparse(statement.targets[0]).removeprefix("(").removesuffix(")")
    return None


def cut_name(op: Op) -> str | None:
    """The expression that the op cuts."""
    statement = _statement(op)
    if statement is None:
        return None
    found = [node for call in _calls(statement, op) for node in _receiver(call)]
    if not found and op.name in ("select", "slice"):
        indexed = (node.value for node in ast.walk(statement) if isinstance(node, ast.Subscript))
        found = [n for n in indexed if not isinstance(n, ast.Subscript) and getattr(n, "attr", "") != "shape"]
    written = set(map(_operand, found))
    return written.pop() if len(written) == 1 else None


def part_names(join: Join) -> list[str]:
    """One expression for each part of the join, or none at all."""
    calls = _calls(_statement(join.op), join.op)
    listed = calls[0].args[0] if len(calls) == 1 and calls[0].args else None
    if isinstance(listed, ast.Name):
        return [f"{listed.id}[{position}]" for position in range(len(join.parts))]
    if not isinstance(listed, (ast.List, ast.Tuple)):
        return []
    starred = [node for node in listed.elts if isinstance(node, ast.Starred)]
    if len(starred) > 1:
        return []
    names: list[str] = []
    for node in listed.elts:
        if isinstance(node, ast.Starred):
            count = len(join.parts) - len(listed.elts) + 1
            names += [f"{_operand(node.value)}[{position}]" for position in range(count)]
        else:
            names.append(_operand(node))
    return names if len(names) == len(join.parts) else []


def _statement(op: Op) -> ast.AST | None:
    """The innermost statement around the op's line. Of a loop, only what it iterates over."""
    frame = op.site.statement
    if frame is None or not op.site.exact:
        return None
    statements = _statements("".join(source_lines(frame.file)))
    around = [node for node in statements if node.lineno <= frame.line <= (node.end_lineno or 0)]
    if not around:
        return None
    return getattr(around[-1], "iter", None) if hasattr(around[-1], "body") else around[-1]


@lru_cache(maxsize=8)
def _statements(source: str) -> Collection[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):
        return []


def _calls(node: ast.AST | None, op: Op) -> list[ast.Call]:
    names = (op.name, op.name.removesuffix("_with_sizes"))
    return [
        call
        for call in (ast.walk(node) if node else ())
        if isinstance(call, ast.Call) and getattr(call.func, "attr", getattr(call.func, "id", "")) in names
    ]


def _receiver(call: ast.Call) -> list[ast.expr]:
    if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) not in _MODULES:
        return [call.func.value]
    return call.args[:1]


def _operand(node: ast.expr) -> str:
    is_atom = isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
    return ast.unparse(node) if is_atom else f"({ast.unparse(node)})"
