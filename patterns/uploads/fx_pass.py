"""The `create-on-device` pass."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Declined, Pass
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import operand

from .matcher import (
    BLANKS,
    ZEROS_AND_ONES,
    Upload,
    find_uploads,
    is_factory,
    rounds_by_device,
)

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

# Devices without a whole set of kernels for this dtype.
_LACKING = {"mps": "float64"}


class CreateOnDevice(Pass[Upload]):
    """Makes a tensor on the device, instead of making it on the host and copying it over.

    ## Rewrites

    - A factory (`zeros`, `ones`, `full`, `empty`, `eye`, `arange`, `linspace`, the windows, and the `_like`
      and `new_` forms) whose result goes to a device by `to`, `cuda` or `type_as`, in any dtype.
    - Up to seven steps in between, in place or not: fills, casts, `triu` and `tril`, `repeat`, comparisons
      and plain arithmetic. Views are not counted.
    - Random factories and fills, only with `allow_random=True`. The device has a generator of its own, so
      they draw other numbers, and later draws on the host and on the device shift.

    The result is exact, except where a device may round otherwise: `linspace`, `logspace`, the windows,
    `arange` over fractions, division, and arithmetic in half precision.

    ## Declines

    - The host's tensor is also returned, or used on the host.
    - A random op is given a generator.
    - A value that may round otherwise goes into a comparison or becomes an integer.
    """

    name = "create-on-device"
    order = 10
    safety = "close"

    def find(self, graph: Graph) -> Iterable[Upload]:
        return find_uploads(graph)

    def apply(self, match: Upload, edit: Editor) -> None:
        _require_same_values(match, edit)
        # "cuda" stands for whichever GPU is current in each call.
        device = match.moves[0].args.get("device") or match.moves[0].output.device
        twins: dict[Value, Value] = {}
        for op in match.ops:
            edit.before(next((move for move in match.moves if move.index >= op.index), match.moves[-1]))
            if op in match.moves:
                edit.replace(op.output, _as_moved(match, op, twins[operand(op)], edit))
                continue
            changed: dict[str, Any] = {
                name: twins[given] for name, given in op.args.items() if _is_in(given, twins)
            }
            if op.args.get("device") or is_factory(op):
                changed["device"] = device
            if op.args.get("pin_memory"):
                changed["pin_memory"] = False
            if _can_take_any_dtype(match):
                changed["dtype"] = match.moves[0].output.dtype
            twins.update(zip(op.outputs, edit.repeat(op, **changed), strict=True))
            if op.random or op.writes:
                edit.erase(op)
        edit.note(f"{match.making[0].name} runs on {device}, and nothing is copied there")

    def cases(self) -> list[Case]:
        return [
            Case("zeros of 32×256", _add_zeros, ((32, 256),)),
            Case("zeros of 4096×1024", _add_zeros, ((4096, 1024),)),
            Case("positions of 64×512", _add_positions, ((64, 512),)),
            Case("causal mask of 2048×2048", partial(_mask, fill=-1e9), ((2048, 2048),)),
        ]


def _require_same_values(match: Upload, edit: Editor) -> None:
    if match.stays_on_host:
        raise Declined("the host's tensor is also returned or used on the host")
    values = [value for op in match.making for value in op.outputs]
    device = match.moves[0].output.device.partition(":")[0]
    if any(value.dtype == _LACKING.get(device) for value in values):
        raise Declined(f"{device} has no {_LACKING[device]}")
    if match.is_random:
        if not edit.allow_random:
            raise Declined("the device would draw other random numbers: allow_random=True permits that")
        if any(op.args.get("generator") is not None for op in match.making):
            raise Declined("its generator belongs to the host")
        edit.inexact()
    elif (first := next((op for op in match.making if rounds_by_device(op)), None)) is not None:
        edit.inexact()
        if any(not op.output.is_floating for op in match.ops if op.index >= first.index):
            raise Declined(f"the device may round {first.name} otherwise, which could change a whole number")


def _as_moved(match: Upload, move: Op, twin: Value, edit: Editor) -> Value:
    """The twin, or a copy of it where the move did more than change the device."""
    moved = move.output
    is_whole = twin.offset == 0 and all(v.numel == twin.numel for v in edit.graph.aliases(operand(move)))
    is_same = (twin.dtype, twin.stride) == (moved.dtype, moved.stride)
    if is_whole and is_same and len(match.moves) == 1 and move is match.ops[-1]:
        return twin
    return edit.call("to.dtype", twin, moved.dtype, False, True, move.args.get("memory_format"))


def _can_take_any_dtype(match: Upload) -> bool:
    return len(match.ops) == 2 and match.making[0].name in BLANKS | ZEROS_AND_ONES


def _is_in(given: Any, twins: dict[Value, Value]) -> bool:
    return isinstance(given, Value) and given in twins


def _add_zeros(x: Any) -> Any:
    import torch

    return x + torch.zeros(x.shape).to(x.device)


def _add_positions(x: Any) -> Any:
    import torch

    return x + torch.arange(x.size(1)).unsqueeze(0).repeat(x.size(0), 1).type_as(x)


def _mask(scores: Any, *, fill: float) -> Any:
    import torch

    return scores + torch.empty(scores.shape).fill_(fill).triu_(1).to(scores.device)
