"""Loops that do the same small computation for each parameter or gradient in turn."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchtidy.graph.components import components
from torchtidy.graph.gradients import gradients
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.source.statements import place_of

Purpose = Literal["average", "copy", "descent", "clip-norm", "clip-each", "clip-value", "norm", "other"]

_FEWEST_TENSORS = 8
_VIEWS = frozenset({"detach", "alias", "view", "reshape", "flatten", "to", "contiguous", "clone"})
_LINEAR = frozenset({"add", "sub", "mul", "lerp", "copy"})
_NORMS = frozenset({"norm", "linalg_vector_norm", "linalg_norm", "frobenius_norm"})
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
_OTHERS = frozenset(
    {"div", "neg", "abs", "sqrt", "pow", "square", "sign", "addcmul", "addcdiv", "sum", "max", "item"}
)
_SCALAR_GLUE = frozenset({"empty", "lift_fresh", "is_nonzero", "gt", "lt", "ge", "le", "reciprocal"})
_CLEARS = frozenset({"zero_", "fill_", "detach_"})  # of gradients, which zero-grad-fill speaks for
_ASSIGNS_DATA = "_has_compatible_shallow_copy_type"  # all that `p.data = ...` shows
_PER_TENSOR = _VIEWS | _LINEAR | _NORMS | _CLAMPS | _OTHERS


@dataclass(frozen=True)
class ParameterLoop:
    purpose: Purpose
    ops: list[Op]
    tensors: list[Value]  # the parameter or gradient of each iteration
    reads_gradients: bool

    @property
    def is_checked(self) -> bool:
        """Whether the loop is known to compute just what the usual call for its purpose does."""
        if self.purpose in ("clip-norm", "clip-each"):
            orders = (op.args.get("ord", op.args.get("p")) for op in self.ops if "norm" in op.name)
            return all(order in (None, 2, "fro") for order in orders) and not any(
                op.name == "abs" for op in self.ops
            )
        if self.purpose == "clip-value":
            limits = [(op.args.get("min"), op.args.get("max")) for op in self.ops if base_name(op) in _CLAMPS]
            return all(isinstance(high, (int, float)) and low == -high for low, high in limits)
        if self.purpose in ("average", "descent"):
            return all(_is_usual(self.purpose, body) for body in iterations(self.ops))
        return True


def _is_usual(purpose: Purpose, body: list[Op]) -> bool:
    """An average's two factors add up to one, and a descent leaves the parameter's own at one."""
    factors = _factors(body)
    if factors is None:
        return False
    return math.isclose(sum(factors.values()), 1) if purpose == "average" else 1 in factors.values()


def _factors(body: list[Op]) -> dict[int, float] | None:
    """The last result as a sum of the tensors that went in, by storage. None where a number is unknown."""
    sums: dict[int, dict[int, float]] = {}
    result: dict[int, float] = {}
    for op in body:
        name, args = base_name(op), op.args
        number = args.get({"mul": "other", "lerp": "weight"}.get(name, "alpha"), 1)
        tensors = [value for value in op.inputs if value.ndim]
        if name == "mul" and isinstance(number, Value):
            number = args["self"]
        if not isinstance(number, (int, float)) or len(tensors) != (
            1 if name == "mul" or name in _VIEWS else 2
        ):
            return None
        by_name: dict[str, list[float]] = {
            "mul": [number],
            "add": [1, number],
            "sub": [1, -number],
            "lerp": [1 - number, number],
            "copy": [0, 1],
        }
        result = defaultdict(float)
        for tensor, scale in zip(tensors, by_name.get(name, [1]), strict=True):
            for storage, factor in sums.get(tensor.storage, {tensor.storage: 1}).items():
                result[storage] += scale * factor
        sums[op.output.storage] = result
    return result


def parameter_loops(graph: Graph) -> list[ParameterLoop]:
    grads = set(graph.shared(gradients))
    parameters = {value.storage for value in graph.inputs if value.is_parameter}
    if len(parameters) < _FEWEST_TENSORS:
        return []
    loops = list(_clipped_one_by_one(graph))
    for stretch in _stretches(graph, grads):
        for ops in _loops_in(stretch):
            loop = _describe(ops, parameters, grads)
            if loop is not None and loops and _rescales_after_norms(loops[-1], loop):
                norms = loops.pop()
                loop = ParameterLoop("clip-norm", norms.ops + loop.ops, norms.tensors, True)
            if loop is not None:
                loops.append(loop)
    return loops


def _clipped_one_by_one(graph: Graph) -> Iterator[ParameterLoop]:
    """`clip_grad_norm_`, called for each parameter by itself."""
    by_line = defaultdict(list)
    for op in graph.ops:
        if any(frame.file.endswith("clip_grad.py") for frame in op.site.frames[:3]):
            by_line[place_of(op.site)].append(op)
    for ops in by_line.values():
        norms = [op for op in ops if op.name == "_foreach_norm"]
        if len(norms) >= _FEWEST_TENSORS and all(len(op.inputs) == 1 for op in norms):
            yield ParameterLoop("clip-each", ops, [op.inputs[0] for op in norms], True)


def base_name(op: Op) -> str:
    return op.name.removesuffix("_")


def _stretches(graph: Graph, grads: set[int]) -> Iterator[list[Op]]:
    """Unbroken runs of elementwise ops and reductions that read no activation."""
    lasting = grads | {value.storage for value in graph.inputs}
    stretch: list[Op] = []
    made: set[int] = set()
    for op in graph.ops:
        if op.name == _ASSIGNS_DATA or (op.name in _CLEARS and op.inputs[0].storage in grads):
            continue
        tensors = [value for value in op.inputs if value.ndim]
        is_known = base_name(op) in (_PER_TENSOR if tensors else _PER_TENSOR | _SCALAR_GLUE)
        reads_state = all(value.storage in lasting or value.storage in made for value in tensors)
        if op.phase == "forward" and is_known and reads_state and all(value.is_plain for value in tensors):
            stretch.append(op)
            made.update(value.storage for value in op.outputs)
        elif stretch:
            if len(stretch) >= _FEWEST_TENSORS:
                yield stretch
            stretch, made = [], set()
    yield stretch


def _loops_in(stretch: list[Op]) -> Iterator[list[Op]]:
    """Lines that take turns belong to one loop."""
    lines = Counter(op.site.frames for op in stretch)
    last_of = {op.site.frames: position for position, op in enumerate(stretch)}
    ops: list[Op] = []
    end = -1
    for position, op in enumerate(stretch):
        if lines[op.site.frames] >= _FEWEST_TENSORS:
            end = max(end, last_of[op.site.frames])
        if position <= end:
            ops.append(op)
        if position == end:
            yield ops
            ops = []


def iterations(ops: list[Op]) -> list[list[Op]]:
    """The ops on each tensor. Scalars, such as a running total, do not tie iterations together."""
    on_tensors = [op for op in ops if any(value.ndim for value in op.inputs)]
    return components(
        on_tensors, lambda op: [value.storage for value in (*op.inputs, *op.outputs) if value.ndim]
    )


def _describe(ops: list[Op], parameters: set[int], grads: set[int]) -> ParameterLoop | None:
    tensors, bodies = [], []
    for body in iterations(ops):
        own = [
            value
            for op in body
            for value in op.inputs
            if value.storage in parameters or value.storage in grads
        ]
        if own:
            tensors.append(own[0])
            bodies.append(body)
    if len(tensors) < _FEWEST_TENSORS:
        return None
    body = bodies[0]
    names = {base_name(op) for op in body} - _VIEWS
    if not names:
        return None
    made = {
        value.storage for op in body if not op.writes and base_name(op) not in _VIEWS for value in op.outputs
    }
    read = {value.storage for op in body for value in op.inputs if value.ndim} - made
    written = {value.storage for op in body for value in op.writes} - made
    return ParameterLoop(_purpose(names, read, written, grads), ops, tensors, bool(read & grads))


def _purpose(names: set[str], read: set[int], written: set[int], grads: set[int]) -> Purpose:
    if not written and (names & _NORMS or ("sum" in names and names & {"pow", "square", "mul", "abs"})):
        return "norm" if len(read) == 1 else "other"
    if len(read) == 1:
        return "clip-value" if names <= _CLAMPS and read & grads else "other"
    if len(read) == 2 and names <= _LINEAR:
        if read & grads:
            return "descent" if names & {"add", "sub"} and not written & grads else "other"
        return "copy" if names == {"copy"} else "average"
    return "other"


def _rescales_after_norms(norms: ParameterLoop, scaling: ParameterLoop) -> bool:
    only_scales = {base_name(op) for op in scaling.ops} - _VIEWS <= {"mul", "div", "copy"}
    same = {value.storage for value in norms.tensors} == {value.storage for value in scaling.tensors}
    return norms.purpose == "norm" and norms.reads_gradients and only_scales and same
