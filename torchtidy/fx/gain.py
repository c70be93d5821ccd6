"""Times one rewrite against what it replaces, for the rewrites that can lose."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.fx.node import map_aggregate

from torchtidy.fx.base import Declined, NotFaster
from torchtidy.fx.lift import Lifted
from torchtidy.fx.liveness import Edits
from torchtidy.fx.lower import as_function
from torchtidy.fx.metadata import Metadata, is_symbolic
from torchtidy.fx.modes import Mode
from torchtidy.graph.ops import Op, Value
from torchtidy.measure.harness import Harness
from torchtidy.measure.paired import PairedTimes, compare
from torchtidy.measure.rehearsal import rehearse, with_valid_stand_ins
from torchtidy.measure.sandbox import sandbox
from torchtidy.measure.stand_ins import make_input
from torchtidy.measure.timers import timer_for
from torchtidy.measure.trial import CannotReplay

_BUDGET_S = 0.5


def require_faster(lifted: Lifted, edits: Edits, mode: Mode) -> str:
    """Raises `NotFaster` unless the edits gain, forward and backward together. Returns what was measured."""
    dead = edits.dead()
    before = sorted(dead, key=edits.position)
    results = [old for old in edits.replaced if old.escapes or any(user not in dead for user in old.users)]
    sides = [(before, results), (edits.needed(), [edits.replaced[old] for old in results])]
    if any(value.device == "meta" for value in results):
        raise Declined("it can be slower, and cannot be timed on the meta device")
    if any(op.random for ops, _ in sides for op in ops):
        raise Declined("it can be slower, and timing it would draw random numbers")
    device = next((value.device for value in results if value.device not in ("", "cpu")), "cpu")
    if device.startswith("cuda") and torch.cuda.is_current_stream_capturing():
        raise Declined("it can be slower, and cannot be timed while a CUDA graph is captured")

    def timed() -> PairedTimes:
        runners = [_runner(lifted.metadata, *side, device) for side in sides]
        safely = rehearse(runners, device)
        return compare([*map(safely, runners)], timer_for(device), _BUDGET_S, until=PairedTimes.is_decided)

    try:
        with sandbox(device), mode.entered():
            times = with_valid_stand_ins(timed)
    except (CannotReplay, RuntimeError) as error:
        raise Declined(f"it can be slower, and could not be timed: {str(error).splitlines()[0]}") from None
    if not times.is_faster():
        raise NotFaster(f"it measures {times.speedup().median:.2f}x at these shapes")
    return f"measured {times.speedup().median:.2f}x"


def _runner(
    metadata: Metadata, ops: Sequence[Op], outputs: Sequence[Value], device: str
) -> Callable[[], object]:
    made = {value for op in ops for value in op.outputs}
    read = (*(value for op in ops for value in op.inputs), *outputs)
    inputs = [value for value in dict.fromkeys(read) if value not in made]
    fixed = [
        replace(op, args=map_aggregate(op.args, lambda x: metadata.hint(x) if is_symbolic(x) else x))
        for op in ops
    ]
    written = {value.storage for op in ops for value in op.writes}
    harness = Harness(
        [make_input(value, metadata.hint) for value in inputs],
        device,
        gets_gradient=True,
        written=[position for position, value in enumerate(inputs) if value.storage in written],
        grad_enabled=torch.is_grad_enabled(),
    )
    return harness.callable(as_function(fixed, inputs, outputs).forward)
