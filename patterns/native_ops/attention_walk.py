"""The way from a softmax to the products before and after it, and what is done to the scores on that way."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

from torchtidy.graph.families import RESHAPES, TRANSPOSES
from torchtidy.graph.literals import literal
from torchtidy.graph.ops import Graph, Op, Size, UnknownNumber, Value
from torchtidy.graph.products import Product, read_product
from torchtidy.graph.regions import is_number, is_plain_cast, kind, operand, permutation, readers, sole_reader

_MAX_STEPS = 12


@dataclass(frozen=True)
class Arranged:
    """A tensor, and the permutation that brings it to (batch..., rows, columns)."""

    value: Value
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.value.shape[dim] for dim in self.order)


@dataclass(frozen=True)
class ScoreOp:
    """What is done to the scores. "hide" fills them where the mask is true, and "keep" where it is false."""

    action: Literal["scale", "add", "hide", "keep"]
    number: float = 1.0
    mask: Value | None = None


@dataclass
class ScorePath:
    """What has been gathered on the way from the softmax to the two products."""

    graph: Graph
    ops: list[Op]
    idle: list[Op] = field(default_factory=list)
    steps: list[ScoreOp] = field(default_factory=list)  # last first
    query_scales: list[tuple[str, Any]] = field(default_factory=list)
    batches: set[tuple[Size, ...]] = field(default_factory=set)  # of the scores, wherever they are masked
    assumed: dict[UnknownNumber, float] = field(default_factory=dict)
    dropout: float = 0.0

    def number(self, argument: Any, usual: float) -> float | None:
        argument = literal(argument) if isinstance(argument, Value) else argument
        if isinstance(argument, UnknownNumber):
            return self.assumed.setdefault(argument, usual)
        return float(argument) if is_number(argument) else None


def _passes_through(op: Op, key_dim: int) -> bool:
    """Whether the op leaves each row of scores as it is, regrouping the batch dims at most."""
    if op.name in RESHAPES:
        source = operand(op)
        return key_dim == -1 and op.output.dtype == source.dtype and op.output.shape[-2:] == source.shape[-2:]
    return op.name in ("clone", "contiguous", "alias") or (is_plain_cast(op) and op.output.is_floating)


def down(walk: ScorePath, weights: Value, key_dim: int) -> tuple[Product, int, int] | None:
    """The product that applies the weights, their side in it, and their dim that it must sum over."""
    for _ in range(_MAX_STEPS):
        walk.idle += _unwanted_average(walk.graph, weights)
        found = [op for op in readers(weights) if op not in walk.idle]
        if len(found) != 1 or found[0].opaque or not found[0].outputs:
            return None
        op = found[0]
        walk.ops.append(op)
        product = read_product(op)
        if product is not None:
            if product.operands.count(weights) != 1 or op.name == "baddbmm":
                return None
            return product, product.operands.index(weights), key_dim
        if kind(op) == "dropout" and not walk.dropout and isinstance(op.args["p"], (int, float)):
            walk.dropout = op.args["p"] if op.args["train"] else 0.0
        elif operand(op) is not weights or not _passes_through(op, key_dim):
            return None
        weights = op.output
    return None


def _unwanted_average(graph: Graph, weights: Value) -> list[Op]:
    """What `nn.MultiheadAttention` makes of its weights by default, where no op goes on to use it."""
    for view in weights.users:
        mean = sole_reader(view.output) if view.name == "view" else None
        if mean is not None and mean.name == "mean" and not (mean.output.users or mean.output.escapes):
            # A recording cannot tell whether Python keeps a result, and hand-written code would want it.
            caller = mean.site.frames[0].function if mean.site.frames else ""
            if not graph.recorded or caller == "multi_head_attention_forward":
                return [view, mean]
    return []


def up(walk: ScorePath, scores: Value, key_dim: int) -> tuple[Product, int] | None:
    """The product that makes the scores, and the dim of its result that holds the keys."""
    for _ in range(_MAX_STEPS):
        op = scores.producer
        if op is None or op.opaque:
            return None
        walk.ops.append(op)
        product = read_product(op)
        if product is not None:
            return (product, key_dim % scores.ndim) if _take_addend(walk, op) else None
        earlier = operand(op) if _passes_through(op, key_dim) else _undo_step(walk, op)
        if earlier is None or (op.name not in RESHAPES and earlier.shape != scores.shape):
            return None
        scores = earlier
    return None


def _take_addend(walk: ScorePath, op: Op) -> bool:
    if op.name != "baddbmm":
        return True
    beta, alpha = walk.number(op.args["beta"], 1), walk.number(op.args["alpha"], 1)
    if beta is None or alpha is None:
        return False
    if beta:
        _mask(walk, op, ScoreOp("add", beta, operand(op)))
    walk.steps.append(ScoreOp("scale", alpha))
    return True


def _mask(walk: ScorePath, op: Op, step: ScoreOp) -> None:
    walk.steps.append(step)
    walk.batches.add(op.output.shape[:-2])


def _undo_step(walk: ScorePath, op: Op) -> Value | None:
    """Note what the op does to the scores, and return them as they were before."""
    name = kind(op)
    if name in ("mul", "div"):
        return _undo_scale(walk, op)
    if name in ("add", "sub"):
        scores, mask, weight = operand(op), op.args["other"], walk.number(op.args["alpha"], 1)
        if not isinstance(scores, Value) or not isinstance(mask, Value) or weight is None:
            return None
        if name == "add" and weight == 1 and not _comes_from_product(scores):
            scores, mask = mask, scores
        _mask(walk, op, ScoreOp("add", weight if name == "add" else -weight, mask))
        return scores
    if name == "masked_fill":
        scores, fill, action, mask = operand(op), op.args["value"], "hide", op.args["mask"]
    elif name == "where" and len(op.args) == 3:
        mask, scores, fill = op.args.values()
        action = "keep"
        if not isinstance(scores, Value) or not scores.ndim or _filled_with(scores) is not scores:
            scores, fill, action = fill, scores, "hide"
        fill = _filled_with(fill)
    else:
        return None
    number = walk.number(fill, -inf)
    if number is None or not isinstance(scores, Value) or mask.dtype != "bool":
        return None
    _mask(walk, op, ScoreOp("hide" if action == "hide" else "keep", number, mask))
    return scores


def _filled_with(tensor: Any) -> Any:
    """The number of a `full_like`, or else the argument itself."""
    op = tensor.producer if isinstance(tensor, Value) else None
    is_full = op is not None and op.name in ("full", "full_like", "new_full") and sole_reader(tensor)
    return op.args["fill_value"] if op and is_full and tensor.ndim and tensor.is_floating else tensor


def _undo_scale(walk: ScorePath, op: Op) -> Value | None:
    scaled, factor = operand(op), op.args["other"]
    if kind(op) == "mul" and not (isinstance(scaled, Value) and scaled.ndim):
        scaled, factor = factor, scaled
    if not isinstance(scaled, Value) or op.args.get("rounding_mode") is not None:
        return None
    number = walk.number(factor, 0.125 if kind(op) == "mul" else 8.0)
    if number is not None and 0 < number < inf:
        walk.steps.append(ScoreOp("scale", number if kind(op) == "mul" else 1 / number))
    elif number is None and _is_unmasked(scaled):
        if isinstance(factor, Value) and factor.shape[-2:] not in ((), (1,), (1, 1)):
            return None
        walk.query_scales.append((kind(op), factor))
    else:
        return None
    return scaled


def _is_unmasked(scores: Value) -> bool:
    op = scores.producer
    return op is not None and op.name != "baddbmm" and read_product(op) is not None


def _comes_from_product(scores: Value) -> bool:
    for _ in range(_MAX_STEPS):
        op = scores.producer
        if op is None or len(readers(scores)) != 1:
            return False
        if read_product(op) is not None:
            return True
        same = [value for value in op.inputs if value.numel == scores.numel and value.is_floating]
        if not same:
            return False
        scores = same[0]
    return False


def peel(walk: ScorePath, arranged: Arranged) -> Arranged:
    """Take in the transposes and the scaling of the query or the key that are for this product alone."""
    for _ in range(_MAX_STEPS):
        op = arranged.value.producer
        if op is None or sole_reader(arranged.value) not in walk.ops or op.writes:
            break
        last = walk.ops[0]
        if (op.grad_enabled, op.autocast) != (last.grad_enabled, last.autocast):
            break
        source = operand(op)
        if not isinstance(source, Value) or source.dtype != arranged.value.dtype:
            break
        if op.name in TRANSPOSES:
            order = permutation(op)
            arranged = Arranged(source, tuple(order[dim] for dim in arranged.order))
        elif kind(op) in ("mul", "div") and is_number(op.args["other"]) and _undo_scale(walk, op):
            arranged = Arranged(source, arranged.order)
        else:
            break
        walk.ops.append(op)
    return arranged
