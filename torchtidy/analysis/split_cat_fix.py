"""The edit for a split-cat finding, as code in the user's own names where the source shows them."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import lru_cache

from torchtidy.dataflow.graph import Op, Value
from torchtidy.dataflow.split_cat import Rejoined, Unjoined
from torchtidy.dataflow.view_runs import JOINS, Join, Run
from torchtidy.dataflow.view_steps import Step, reshaping, steps_for
from torchtidy.dataflow.views import CUTS, View, Views, coalesced
from torchtidy.source import source_lines

_MOST_SHOWN = 6
_MODULES = ("torch", "th", "np")


def merging_code(found: Rejoined) -> str:
    names: dict[Value, str] = {}
    for op in found.ops:
        if op.name in CUTS and op.args["self"] not in names and (name := _cut_name(op)):
            names[op.args["self"]] = name
    lines = [_merged_join(join, runs, names) for join, runs in found.runs.items()]
    return "\n".join(_shortened(list(dict.fromkeys(lines)), "# and so on"))


def bypassing_code(found: Unjoined) -> str:
    join = found.join
    written = _part_names(join)
    names = {part: written[at] if written else f"parts[{at}]" for at, part in enumerate(join.parts)}
    pieces = []
    for view, portion in sorted(found.pieces.values(), key=lambda piece: piece[1].start):
        if len(portion.views) == 1 and portion.views[0] == View.whole(part := portion.views[0].base):
            fits = part.ndim >= view.base.ndim - 1
            code = _code(names[part], view.within(part, join.dim, portion.start)) if fits else names[part]
        else:
            listed = ", ".join(_code(names[each.base], each) for each in portion.views)
            code = f"{_call(join, listed)}" if len(portion.views) > 1 else listed
        pieces.append(code)
    cuts = {op for op in found.ops if op.name in CUTS}
    target = _target(cuts.pop(), CUTS) if len(cuts) == 1 else None
    if target is None or target.count(",") not in (0, len(pieces) - 1):
        target = "pieces"
    return f"{target} = {', '.join(_shortened(pieces, '...'))}"


def _merged_join(join: Join, runs: list[Run], names: dict[Value, str]) -> str:
    target = _target(join.op, JOINS) or "result"
    written = dict(zip(join.parts, _part_names(join), strict=False))
    if all(len(run.parts) == 1 for run in runs) and len(runs) > 1:
        view = next(run.view for run in runs if run.view)
        dim = next((dim for dim, size in enumerate(view.base.shape) if view.window(dim) != (0, size)), 0)
        low, high = view.window(dim)
        name = names.get(view.base, "x")
        cut = f"unbind({dim})" if len(view.shape) < view.base.ndim else f"split({high - low}, dim={dim})"
        return (
            f"pieces = {name}.{cut}\n{target} = torch.{join.op.name}([pieces[i] for i in order]{_dim(join)})"
        )
    items = []
    for parts, view in runs:
        if view is None:
            code = written.get(parts[0]) or _piece(parts[0], names) or "other"
            lacks_dim = parts[0].ndim < join.op.output.ndim
            items.append(_chained(code, reshaping(parts[0].shape, join.shape(1))) if lacks_dim else code)
        else:
            items.append(_code(names.get(view.base, "x"), view))
    if len(runs) > 1:
        return f"{target} = torch.cat([{', '.join(_shortened(items, '...'))}], dim={join.dim})"
    [(_, view)] = runs
    assert view is not None
    return f"{target} = {items[0]}{'' if view.needs_copy or _is_contiguous(view) else '.contiguous()'}"


def _is_contiguous(view: View) -> bool:
    memory = coalesced(
        each._replace(dim=0, step=each.step * view.base.stride[each.dim]) for each in view.walk
    )
    return len(memory) <= 1 and all(each.step == 1 for each in memory)


def _piece(part: Value, names: dict[Value, str]) -> str | None:
    """An unmerged piece of a named tensor."""
    return next((_code(names[base], view) for base, view in Views().of(part).items() if base in names), None)


def _call(join: Join, listed: str) -> str:
    return f"torch.{join.op.name}([{listed}]{_dim(join)})"


def _dim(join: Join) -> str:
    return f", dim={join.dim}" if "dim" in join.op.args else ""


def _shortened(items: list[str], rest: str) -> list[str]:
    return items if len(items) <= _MOST_SHOWN else [*items[: _MOST_SHOWN - 1], rest]


def _code(name: str, view: View) -> str:
    return _chained(name, steps_for(view) or ())


def _chained(code: str, steps: Iterable[Step]) -> str:
    for name, args in steps:
        if name == "slice":
            dim, start, end, step = args
            code += f"[{':, ' * dim}{start or ''}:{end}{f':{step}' if step != 1 else ''}]"
        elif name == "select":
            code += f"[{':, ' * args[0]}{args[1]}]"
        elif name == "unflatten":
            code += f".unflatten({args[0]}, {(-1, *args[1][1:])})"
        else:
            listed = args[0] if name in ("reshape", "permute") else args
            code += f".{name}({', '.join(map(str, listed))})"
    return code


def _statement(op: Op) -> ast.AST | None:
    """The innermost statement around the op's line; of a compound one, only its head."""
    frame = op.site.statement
    tree = None if frame is None or not op.site.exact else _parsed("".join(source_lines(frame.file)))
    if frame is None or tree is None:
        return None
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= frame.line <= (node.end_lineno or 0)
    ]
    if not around or hasattr(around[-1], "body"):
        return getattr(around[-1], "iter", None) if around else None
    return around[-1]


@lru_cache(maxsize=8)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _calls(node: ast.AST | None, names: Iterable[str]) -> list[ast.Call]:
    return [
        call
        for call in (ast.walk(node) if node else ())
        if isinstance(call, ast.Call) and getattr(call.func, "attr", getattr(call.func, "id", "")) in names
    ]


def _target(op: Op, names: Iterable[str]) -> str | None:
    """What the op's result is assigned to, where the statement is just that."""
    statement = _statement(op)
    if isinstance(statement, ast.Assign) and _calls(statement, names) == [statement.value]:
        return ast.unparse(statement.targets[0]).strip("()")
    return None


def _cut_name(op: Op) -> str | None:
    """The expression that is cut, where the statement has only one that it can be."""
    statement = _statement(op)
    found = set()
    for call in _calls(statement, {op.name, "split"} if op.name == "split_with_sizes" else {op.name}):
        is_method = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) not in _MODULES
        found.update(
            [call.func.value] if is_method and isinstance(call.func, ast.Attribute) else call.args[:1]
        )
    if not found and statement and op.name in ("select", "slice"):
        indexed = [node.value for node in ast.walk(statement) if isinstance(node, ast.Subscript)]
        found = {
            node
            for node in indexed
            if not isinstance(node, ast.Subscript) and getattr(node, "attr", "") != "shape"
        }
    written = {_operand(node) for node in found}
    return written.pop() if len(written) == 1 else None


def _part_names(join: Join) -> list[str]:
    calls = _calls(_statement(join.op), {join.op.name})
    listed = calls[0].args[0] if len(calls) == 1 and calls[0].args else None
    if isinstance(listed, ast.Name):
        return [f"{listed.id}[{position}]" for position in range(len(join.parts))]
    if not isinstance(listed, (ast.List, ast.Tuple)) or len(listed.elts) != len(join.parts):
        return []
    return [] if any(isinstance(each, ast.Starred) for each in listed.elts) else [*map(_operand, listed.elts)]


def _operand(node: ast.expr) -> str:
    is_atom = isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
    return ast.unparse(node) if is_atom else f"({ast.unparse(node)})"
