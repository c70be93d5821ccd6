"""The edit for a split-cat finding, as code."""

from __future__ import annotations

from collections.abc import Iterable

from torchtidy.graph.families import CUTS
from torchtidy.graph.layout import has_strides
from torchtidy.graph.ops import Graph, Value
from torchtidy.graph.view_calls import ViewCall, calls_for, reshaping
from torchtidy.graph.views import View, Views

from .matcher import Rejoined, Unjoined
from .names import assigned_name, cut_name, part_names
from .neighbours import Join, Neighbours

_MOST_SHOWN = 8


def merging_code(found: Rejoined, graph: Graph) -> str:
    bases = list(dict.fromkeys(run.view.base for runs in found.runs.values() for run in runs if run.view))
    cuts = {op.args["self"]: op for op in reversed(found.ops) if op.name in CUTS}
    names = {
        base: (base in cuts and cut_name(cuts[base])) or ("x" if len(bases) == 1 else f"x{position + 1}")
        for position, base in enumerate(bases)
    }
    lines = [_merged_join(join, runs, names, graph) for join, runs in found.runs.items()]
    return "\n".join(_shortened(list(dict.fromkeys(lines)), "# and likewise for the other joins"))


def bypassing_code(found: Unjoined) -> str:
    join = found.join
    written = part_names(join) or [f"parts[{position}]" for position in range(len(join.parts))]
    names = dict(zip(join.parts, written, strict=True))
    pieces = []
    for view, portion in sorted(found.pieces.values(), key=lambda piece: piece[1].start):
        first = portion.views[0]
        listed = ", ".join(_code(names[each.base], each) for each in portion.views)
        if len(portion.views) > 1:
            pieces.append(_call(join, f"[{listed}]"))
        elif first == View.whole(first.base) and first.base.ndim >= view.base.ndim - 1:
            pieces.append(_code(listed, view.within(first.base, join.dim, portion.start)))
        else:
            pieces.append(listed)
    cuts = [op for op in found.ops if op.name in CUTS]
    target = (len(cuts) == 1 and len(cuts[0].outputs) == len(pieces) and assigned_name(cuts[0])) or "pieces"
    if len(pieces) > _MOST_SHOWN and pieces == written and "[" in written[0]:
        return f"{target} = {written[0].rpartition('[')[0]}"
    return f"{target} = {', '.join(_shortened(pieces, '...'))}"


def _merged_join(join: Join, runs: list[Neighbours], names: dict[Value, str], graph: Graph) -> str:
    target = assigned_name(join.op) or "result"
    first = next(run.view for run in runs if run.view)
    if len(runs) == 1:
        code = _code(names[first.base], first) + _copying_call(first, join.op.output, graph)
        return f"{target} = {code}" + f"  # the {join.op.name} only rebuilds it" * (code == names[first.base])
    if all(len(run.parts) == 1 for run in runs):
        dim = next(dim for dim, size in enumerate(first.base.shape) if first.window(dim) != (0, size))
        start, end = first.window(dim)
        cut = f"unbind({dim})" if len(first.shape) < first.base.ndim else f"split({end - start}, dim={dim})"
        return f"pieces = {names[first.base]}.{cut}\n{target} = {_call(join, '[pieces[i] for i in order]')}"
    written = dict(zip(join.parts, part_names(join), strict=False))
    items = []
    for (part, *rest), view in runs:
        if view and rest:
            items.append(_code(names[view.base], view))
        elif view := next((view for base, view in Views().of(part).items() if base in names), None):
            items.append(_code(names[view.base], view._replace(shape=join.shape(join.extent(part)))))
        else:
            lifting = reshaping(part.shape, join.shape(1)) if part.ndim < join.op.output.ndim else []
            items.append(_chained(written.get(part, "other"), lifting))
    return f"{target} = torch.cat([{', '.join(_shortened(items, '...'))}], dim={join.dim})"


def _copying_call(view: View, result: Value, graph: Graph) -> str:
    """What keeps later code working: the same layout, and memory of its own where it is changed in place."""
    if view.strides is None:
        return ""
    if not has_strides(result, view.strides):
        return ".contiguous()"
    writers = (*graph.writers(result), *graph.writers(view.base, result.producer))
    return ".clone()" if any(writer.phase == "forward" for writer in writers) else ""


def _call(join: Join, parts: str) -> str:
    return f"torch.{join.op.name}({parts}{f', dim={join.dim}' if 'dim' in join.op.args else ''})"


def _shortened(items: list[str], rest: str) -> list[str]:
    return items if len(items) <= _MOST_SHOWN else [*items[: _MOST_SHOWN - 1], rest]


def _code(name: str, view: View) -> str:
    return _chained(name, calls_for(view) or ())


def _chained(code: str, steps: Iterable[ViewCall]) -> str:
    for name, args in steps:
        if name == "slice":
            dim, start, end, step = args
            code += f"[{':, ' * dim}{start or ''}:{end or ''}{f':{step}' if step != 1 else ''}]"
        elif name == "select":
            code += f"[{':, ' * args[0]}{args[1]}]"
        elif name == "unflatten":
            code += f".unflatten({args[0]}, {(-1, *args[1][1:])})"
        else:
            listed = args[0] if name in ("reshape", "permute") else args
            code += f".{name}({', '.join(map(str, listed))})"
    return code
