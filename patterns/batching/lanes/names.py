"""The names that the user's code has for the tensors that a loop indexes, where its line shows them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torchtidy.graph.families import SPLITS
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.pieces import Piece
from torchtidy.source.places import Frame, source_lines

_CUTS = SPLITS | {"unbind", "select", "narrow"}


def source_names(cuts: Iterable[Op], pieces: dict[Value, Piece]) -> dict[Value, str]:
    """A line that cuts three tensors and names three names them in that order. Else none is guessed."""
    by_line: dict[Frame, dict[Value, None]] = defaultdict(dict)
    for op in cuts:
        if op.site.statement is not None and op.output in pieces:
            by_line[op.site.statement][pieces[op.output].base] = None
    names: dict[Value, str] = {}
    for frame, bases in by_line.items():
        statement = _parsed(frame)
        written = list(dict.fromkeys(_cut_expressions(statement))) if statement else []
        if len(written) == len(bases):
            names.update(zip(bases, written, strict=True))
    return names


def _parsed(frame: Frame) -> ast.AST | None:
    lines = source_lines(frame.file)
    text = lines[frame.line - 1].partition("#")[0].strip() if 0 < frame.line <= len(lines) else ""
    try:
        return ast.parse(f"{text} pass" if text.endswith(":") else text)
    except SyntaxError:
        return None


def _cut_expressions(node: ast.AST) -> Iterator[str]:
    """What is indexed, split or iterated, in the order in which Python gets to it."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.Assign, ast.ListComp, ast.GeneratorExp)):
        children = children[1:] + children[:1]
    for child in children:
        yield from _cut_expressions(child)
    for cut in _cut_by(node):
        is_size = isinstance(cut, ast.Attribute) and cut.attr == "shape"
        if isinstance(cut, (ast.Name, ast.Attribute)) and not is_size:
            yield ast.unparse(cut)


def _cut_by(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Subscript):
        return [node.value]
    if isinstance(node, (ast.For, ast.comprehension)):
        return [node.iter]
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id in ("zip", "enumerate")
    ):
        return node.args
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CUTS:
        return node.args[:1] if ast.unparse(node.func.value) == "torch" else [node.func.value]
    return []
