"""Tensors that are made on the host out of nothing but numbers, and then moved to a device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.graph.components import components
from torchtidy.graph.families import CASTS, RESHAPES, TRANSPOSES
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import HALF_PRECISION, data_inputs, in_order, is_view, kind, operand


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BLANKS = _names("empty empty_like empty_strided new_empty new_empty_strided")
ZEROS_AND_ONES = _names("zeros ones eye zeros_like ones_like new_zeros new_ones")
CURVES = _names("linspace logspace hann_window hamming_window bartlett_window blackman_window kaiser_window")
DRAWS = _names("rand randn randint randperm normal rand_like randn_like randint_like")
FACTORIES = (
    BLANKS
    | ZEROS_AND_ONES
    | CURVES
    | DRAWS
    | _names("full full_like new_full scalar_tensor arange range tril_indices triu_indices")
)
# What may come between the factory and the move, each also in its in-place form.
REDRAWS = _names("normal uniform bernoulli random exponential geometric cauchy log_normal")
FILLS = REDRAWS | {"fill", "zero"}
VIEWS = RESHAPES | TRANSPOSES | _names("expand expand_as select slice narrow alias diagonal")
ARITHMETIC = _names("add sub rsub mul div")
STEPS = (
    FILLS
    | VIEWS
    | ARITHMETIC
    | CASTS
    | _names("clone contiguous repeat tile flip triu tril masked_fill fill_diagonal neg abs clamp")
    | _names("eq ne lt le gt ge logical_not bitwise_not")
)
# Each is a kernel on the device. Beyond this many, one copy can be quicker than their launches.
MOST_STEPS = 8

# All that these read of their first argument is its shape and dtype.
_LIKE = frozenset(name for name in FACTORIES if name.endswith("_like") or name.startswith("new_"))


@dataclass(eq=False)
class Upload:
    making: list[Op]  # on the host, the factory first
    moves: list[Op]
    stays_on_host: bool  # other code uses the host's tensor too

    @property
    def ops(self) -> list[Op]:
        return in_order([*self.making, *self.moves])

    @property
    def is_random(self) -> bool:
        return any(op.random for op in self.making)


def find_uploads(graph: Graph) -> Iterator[Upload]:
    if not any(map(_is_move, graph.named(*CASTS))):
        return
    making: list[Op] = []
    made: set[Value] = set()
    for op in graph.ops:
        if _could_run_anywhere(op) and made.issuperset(_tensors_read(op)):
            making.append(op)
            made.update(op.outputs)
    for ops in components(making, lambda op: [v.storage for v in (*_tensors_read(op), *op.outputs)]):
        members = set(ops)
        values = [value for op in ops for value in op.outputs]
        readers = in_order(
            user for value in values for user in value.users if user not in members and _reads(user, value)
        )
        moves = [op for op in readers if _is_move(op)]
        if len({op.output.device for op in moves}) != 1 or sum(not is_view(op) for op in ops) > MOST_STEPS:
            continue
        if any(writer not in members for value in values for writer in graph.writers(value, None, moves[-1])):
            continue  # it is filled with the host's own data
        # A recording does not show what Python keeps, so a result that no op reads is taken as kept.
        is_kept = any(value.escapes or not (value.users or op.writes) for op in ops for value in op.outputs)
        yield Upload(ops, moves, stays_on_host=is_kept or len(readers) > len(moves))


def is_factory(op: Op) -> bool:
    return op.name in FACTORIES and "device" in op.args


def rounds_by_device(op: Op) -> bool:
    """Whether the last bit of the op's result can depend on where it runs."""
    name, dtype = kind(op), op.output.dtype
    if name in ("arange", "range"):
        bounds = [op.args.get(key, 0) for key in ("start", "end", "step")]
        return dtype in HALF_PRECISION or any(isinstance(each, float) and each % 1 for each in bounds)
    if name in ARITHMETIC and op.output.is_floating:
        # A GPU divides by multiplying with the reciprocal, and fuses the multiplication by `alpha`.
        return name == "div" or op.args.get("alpha", 1) != 1 or dtype in HALF_PRECISION
    return name in CURVES


def _could_run_anywhere(op: Op) -> bool:
    if op.opaque or not (is_factory(op) or (kind(op) in STEPS and _tensors_read(op))):
        return False
    return bool(op.outputs) and all(value.device == "cpu" and value.is_plain for value in op.outputs)


def _is_move(op: Op) -> bool:
    return op.name in CASTS and not op.opaque and operand(op).device == "cpu" != op.output.device


def _tensors_read(op: Op) -> list[Value]:
    read = op.inputs[1:] if op.name in _LIKE else op.inputs if op.opaque else data_inputs(op)
    return [value for value in read if not (value.is_number or _is_wrapped_number(op, value))]


def _is_wrapped_number(op: Op, value: Value) -> bool:
    """`x[0] = 1` fills from a tensor that torch makes of the 1."""
    is_literal = value.producer is not None and value.producer.name in ("tensor", "lift_fresh")
    return is_literal and op.name == "fill_" and value is not operand(op) and value.users == [op]


def _reads(op: Op, value: Value) -> bool:
    """Whether the op needs the value to be on the host. A template passes on its device too."""
    return value in _tensors_read(op) or not op.outputs or op.output.device == value.device
