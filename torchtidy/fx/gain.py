"""Times one rewrite against what it replaces, for the rewrites that can lose."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torchtidy.fx.base import Declined, NotFaster
from torchtidy.fx.lift import Lifted
from torchtidy.fx.liveness import Edits
from torchtidy.fx.lower import as_function
from torchtidy.fx.metadata import Metadata, is_symbolic
from torchtidy.fx.modes import Mode
from torchtidy.graph.ops import Op, Value
from torchtidy.measure.sandbox import sandbox

_REQUIRED_GAIN = 1.05
_CLEAR_RATIO = 1.5  # a difference this large needs no more rounds
_ROUNDS = 7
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
    with sandbox(device), mode.entered():
        try:
            old_s, new_s = _best_times([_runner(lifted.metadata, *side) for side in sides])
        except RuntimeError as error:
            raise Declined(
                f"it can be slower, and could not be timed: {str(error).splitlines()[0]}"
            ) from None
    if old_s < _REQUIRED_GAIN * new_s:
        raise NotFaster(f"it measures {old_s / new_s:.2f}x at these shapes")
    return f"measured {old_s / new_s:.2f}x"


def _best_times(runners: Sequence[Callable[[], None]]) -> list[float]:
    best = [float("inf")] * len(runners)
    deadline = perf_counter() + _BUDGET_S
    for round_number in range(_ROUNDS):
        for side, run in enumerate(runners):
            start = perf_counter()
            run()
            best[side] = min(best[side], perf_counter() - start)
        is_clear = max(best) > _CLEAR_RATIO * min(best)
        if round_number >= 1 and (perf_counter() > deadline or (is_clear and round_number >= 2)):
            break
    return best


def _runner(metadata: Metadata, ops: Sequence[Op], outputs: Sequence[Value]) -> Callable[[], None]:
    made = {value for op in ops for value in op.outputs}
    read = (*(value for op in ops for value in op.inputs), *outputs)
    inputs = [value for value in dict.fromkeys(read) if value not in made]
    fixed = [
        replace(op, args=map_aggregate(op.args, lambda x: metadata.hint(x) if is_symbolic(x) else x))
        for op in ops
    ]
    function = as_function(fixed, inputs, outputs).forward
    tensors = [sample(metadata, value) for value in inputs]
    leaves = [tensor for value, tensor in zip(inputs, tensors, strict=True) if value.requires_grad]
    written = {value.storage for op in ops for value in op.writes}
    devices = {torch.device(value.device) for value in outputs} - {torch.device("cpu")}

    def run() -> None:
        pairs = zip(inputs, tensors, strict=True)
        results = function(
            *(tensor.clone() if value.storage in written else tensor for value, tensor in pairs)
        )
        results = [result for result in results if result.requires_grad]
        if results and leaves and torch.is_grad_enabled():
            torch.autograd.grad(results, leaves, [torch.ones_like(r) for r in results], allow_unused=True)
        for device in devices:
            torch.accelerator.synchronize(device)

    return run


def sample(metadata: Metadata, value: Value) -> Any:
    """Zero is a valid index, and the floats are drawn without touching the user's random stream."""
    if value.is_number:
        return 0.5 if value.is_floating else 0
    shape, stride = ([metadata.hint(size) for size in sizes] for sizes in (value.shape, value.stride))
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    memory = torch.zeros(span, dtype=getattr(torch, value.dtype), device="cpu")
    if value.is_floating:
        memory.uniform_(0.1, 1.0, generator=torch.Generator())
    elif value.dtype == "bool":  # in runs, as masks are, and with no row hidden whole
        memory = torch.arange(span, device="cpu") // 7 % 2 == 0
    return memory.to(value.device).as_strided(shape, stride).requires_grad_(value.requires_grad)
