"""Runs linears of several widths on one input as one wide linear."""

from functools import partial

from torchtidy.fx.base import NotFaster
from torchtidy.fx.editor import Editor
from torchtidy.graph.regions import HALF_PRECISION

from ..lanes.numerics import UNDER_AUTOCAST
from ..uneven_linears import UnevenLinears
from .backward import require_all_used, require_one_backward
from .runtime import join_watched, part_watched


def widen(group: UnevenLinears, edit: Editor) -> None:
    first = group.linears[0]
    if group.cost.objection and not edit.by_hand:
        raise NotFaster(group.cost.objection)
    if first.output.dtype in HALF_PRECISION and (first.autocast or first.args["input"].requires_grad):
        edit.may_differ(
            UNDER_AUTOCAST if first.autocast else "a sum in half precision depends too much on its order"
        )
    require_one_backward(edit, [group.linears])
    edit.inexact()
    edit.before(first)
    is_watched = group.join is None and any(values[0].requires_grad for values in group.parameters)
    if is_watched and edit.by_hand:
        require_all_used(edit, (op.output for op in group.linears))
    if is_watched and first.output.requires_grad and not edit.by_hand:
        *joined, witness = edit.function(partial(join_watched, stacked=False), *map(list, group.parameters))
        wide = edit.call("linear", first.args["input"], *joined)
        results = edit.function(partial(part_watched, widths=group.widths), wide, witness)
    else:
        wide = edit.call(
            "linear", first.args["input"], *(edit.call("cat", list(each)) for each in group.parameters)
        )
        results = (wide,) if group.join else edit.call_many("split_with_sizes", wide, group.widths, -1)
    for op, result in zip([group.join] if group.join else group.linears, results, strict=True):
        edit.replace(op.output, result)
    edit.note(f"{len(group.linears)} linears run as one")
    if wide.device != "meta" and not (group.join and group.cost.is_sure_gain):
        edit.require_faster()
