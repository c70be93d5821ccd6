"""Rules for losses: one unreduced call for all lanes, and then each lane's own mean or sum."""

from math import prod

from torchtidy.fx.editor import Editor
from torchtidy.fx.emitting import reshape
from torchtidy.graph.ops import Op, Value

from ..lanes.numerics import ELEMENTWISE_LOSSES
from .rules import Arguments, Result, call, lane_count, rule
from .shapes import Batch, aligned, in_every_lane

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for `reduction`


@rule(*ELEMENTWISE_LOSSES)
def _elementwise_loss(edit: Editor, op: Op, args: Arguments) -> Result:
    guess, count = op.args["self"], lane_count(args)
    if op.args["target"].shape != guess.shape:
        return None
    ready = {
        name: aligned(edit, given, guess.ndim) if isinstance(given, Batch) else given
        for name, given in args.items()
    }
    ready |= {name: in_every_lane(edit, args[name], count) for name in ("self", "target")}
    (losses,) = call(edit, op, {**ready, "reduction": _NONE})
    return _reduced(edit, losses, args["reduction"])


@rule("cross_entropy_loss", "nll_loss", "nll_loss_nd")
def _classification_loss(edit: Editor, op: Op, args: Arguments) -> Result:
    scores, target, count = op.args["self"], op.args["target"], lane_count(args)
    counts_targets = args["reduction"] == _MEAN and not target.is_floating
    if isinstance(args["weight"], Batch) or (counts_targets and args["weight"] is not None):
        return None
    sample_dims = min(scores.ndim - 1, 1)
    samples = count * prod(scores.shape[:sample_dims])
    ready = {
        name: reshape(edit, in_every_lane(edit, args[name], count), (samples, *lane.shape[sample_dims:]))
        for name, lane in (("self", scores), ("target", target))
    }
    (losses,) = call(edit, op, {**args, **ready, "reduction": _NONE})
    losses = reshape(edit, losses, (count, *scores.shape[:sample_dims], *scores.shape[2:]))
    if not counts_targets:
        return _reduced(edit, losses, args["reduction"])
    counted = edit.call("ne.Scalar", in_every_lane(edit, args["target"], count), args["ignore_index"])
    return edit.call("div.Tensor", _reduced(edit, losses, _SUM), _reduced(edit, counted, _SUM))


def _reduced(edit: Editor, losses: Value, reduction: int) -> Value:
    if reduction == _NONE or losses.ndim == 1:
        return losses
    return edit.call(
        "mean.dim" if reduction == _MEAN else "sum.dim_IntList", losses, list(range(1, losses.ndim))
    )
