"""The step's forward and backward with anomaly detection, and without."""

import sys
from collections.abc import Callable
from statistics import mean

import torch

from torchtidy.estimate.subgraph import Subgraph
from torchtidy.graph.gradients import is_tracked
from torchtidy.graph.ops import Op
from torchtidy.measure.trial import CannotReplay, Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.source.places import Site

_FRAMES_OF_A_MODULE_CALL = 2


def build(run: Run, match: Match) -> Trial:
    graph = run.dataflow()
    tracked = list(filter(is_tracked, graph.ops))
    ops = [op for op in tracked if not op.opaque]
    if not ops:
        raise CannotReplay("the step is all compiled code or custom functions")
    step = Subgraph(ops, graph).callable()
    depth = _stack_depth(run, ops)

    def detecting() -> None:
        # The tracebacks cost by their length, so ours must be as long as the user's.
        had = vars(sys).get("tracebacklimit")
        sys.tracebacklimit = depth
        try:
            with torch.autograd.set_detect_anomaly(True, check_nan=bool(match.events)):
                _called_from_depth(depth, step)
        finally:
            if had is None:
                del sys.tracebacklimit
            else:
                sys.tracebacklimit = had

    return Trial(
        before=detecting,
        after=step,
        device=ops[0].output.device,
        basis=f"{len(ops):,} ops and their backward, {depth} calls deep, with anomaly detection and without",
        per_step=len(tracked) / len(ops),
    )


def _stack_depth(run: Run, ops: list[Op]) -> int:
    """Recorded sites leave out the frames that only pass a call on. The stack at `backward` is whole."""
    whole = run.facts.anomalous_backward if run.facts else None
    outer = len(whole.frames) - len(_beneath_backward(run, whole)) if whole else 0
    inner = (
        len(op.site.frames)
        + _FRAMES_OF_A_MODULE_CALL * sum(frame.function == "forward" for frame in op.site.frames)
        for op in ops
    )
    return round(mean(inner)) + outer + 1


def _beneath_backward(run: Run, whole: Site) -> tuple[object, ...]:
    """The recorded site of the call of `backward`, which nodes without a forward op are placed at."""
    nodes = (op for op in run.dataflow().ops if op.phase == "backward")
    return next((op.site.frames for op in nodes if op.site.statement == whole.statement), whole.frames)


def _called_from_depth(depth: int, function: Callable[[], object]) -> object:
    try:
        sys._getframe(depth)
    except ValueError:
        # Through a second frame, because a traceback folds one that repeats.
        return (lambda: _called_from_depth(depth, function))()
    return function()
