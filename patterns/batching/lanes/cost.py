"""A rough cost of running lanes one by one, enough to tell a sure gain and a sure loss from a close call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torchtidy.graph.families import SLICES
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import is_view

from ..columns import Indexed, Stacked
from .search import Lanes

# Above this, a loop is more likely there to bound memory than by mistake.
_MAX_BATCHED_BYTES = 256 << 20
# Batching is not worth timing unless overhead is at least this share of the time that the data takes.
_MIN_OVERHEAD_SHARE = 0.1
_BACKWARD_FACTOR = 3
_CALLS = {"linear": 3, "addmm": 2, "matmul": 2}  # what these come to, with the transposes and views inside
_WATCHING_S = 1e-4  # two autograd functions written in Python, which keep an unused lane's gradients None


class _Speed(NamedTuple):
    op_s: float
    bytes_per_s: float


_CPU = _Speed(op_s=2e-6, bytes_per_s=1e10)
_ACCELERATOR = _Speed(op_s=6e-6, bytes_per_s=5e11)


class LaneCost(NamedTuple):
    """Seconds for one run of the lanes, backward included."""

    overhead_s: float  # what batching saves on calls and on the backward of indexing
    copies_s: float  # what it spends on gathering operands
    data_s: (
        float  # one pass over all that the lanes compute, which a worse layout or a full cache can cost again
    )
    largest_bytes: int

    @property
    def saving_s(self) -> float:
        return max(self.overhead_s - self.copies_s, 0.0)

    @property
    def is_sure_gain(self) -> bool:
        return self.saving_s > self.data_s

    @property
    def objection(self) -> str | None:
        """Why batching is not worth trying, if it is not."""
        if self.largest_bytes > _MAX_BATCHED_BYTES:
            return f"all iterations at once would need a tensor of {self.largest_bytes >> 20} MiB"
        if self.overhead_s <= 0:
            return "there are too few iterations to gain from batching"
        if self.overhead_s < _MIN_OVERHEAD_SHARE * (self.data_s + self.copies_s):
            return "each iteration is large enough to hide its overhead"
        return None


def lane_cost(lanes: Lanes) -> LaneCost:
    graph = lanes.similar.graph
    ends = {column.first for column in lanes.joins}
    batched = [column.first for column in lanes.columns if column.ops or isinstance(column.form, Indexed)]
    added_s = sum(_call_s(value) for value in batched) + sum(_call_s(value) / 4 for value in lanes.loose)
    copies_s, data_s = _WATCHING_S if lanes.watched else 0.0, 0.0
    largest = 0
    for column in lanes.columns:
        value = column.first
        if not isinstance(value, Value) or value in ends:
            continue
        size = graph.hint(value.nbytes) * len(column.items)
        if isinstance(column.form, Stacked) or (isinstance(column.form, Indexed) and column.form.may_repeat):
            copies_s += _pass_s(value, size) + len(column.items) * _call_s(value) / 8
        elif column.ops and not is_view(column.ops[0]):
            data_s += _pass_s(value, size)
        else:
            continue
        largest = max(largest, size)
    return LaneCost(overhead_s(lanes.ops, graph) - added_s, copies_s, data_s, largest)


def uneven_cost(linears: list[Op], graph: Graph, *, is_joined: bool) -> LaneCost:
    """Of linears on one input, against one wide linear."""
    result = linears[0].output
    weights = sum(graph.hint(op.args["weight"].nbytes) for op in linears)
    results = sum(graph.hint(op.output.nbytes) for op in linears)
    copies_s = _pass_s(result, weights) + (0 if is_joined or not result.requires_grad else _WATCHING_S)
    return LaneCost(overhead_s(linears[2:], graph), copies_s, _pass_s(result, results), max(weights, results))


def overhead_s(ops: Iterable[Op], graph: Graph) -> float:
    """What these ops cost apart from their arithmetic."""
    total = 0.0
    for op in ops:
        if not op.outputs:
            continue
        total += _call_s(op.output) * (_CALLS.get(op.name, 1) + (len(op.outputs) - 1) / 4)
        if op.name in SLICES and op.output.requires_grad:
            # Its backward fills a tensor as large as the whole, and adds that to the gradient.
            total += 2 * graph.hint(op.args["self"].nbytes) / _speed(op.output).bytes_per_s
    return total


def _speed(value: Value) -> _Speed:
    return _CPU if value.device == "cpu" else _ACCELERATOR


def _call_s(value: Value) -> float:
    return _speed(value).op_s * (_BACKWARD_FACTOR if value.requires_grad else 1)


def _pass_s(value: Value, size: int) -> float:
    return size / _speed(value).bytes_per_s * (_BACKWARD_FACTOR if value.requires_grad else 1)
