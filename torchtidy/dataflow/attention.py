"""Attention written as a product, a softmax and another product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any, Literal

from torchtidy.dataflow.algebra import literal
from torchtidy.dataflow.formulas import Kernel
from torchtidy.dataflow.graph import Graph, Op, Size, UnknownNumber, Value
from torchtidy.dataflow.products import Product, read_product
from torchtidy.dataflow.regions import (
    RESHAPES,
    TRANSPOSES,
    in_order,
    is_number,
    is_plain_cast,
    is_sealed,
    kind,
    operand,
    permutation,
    sole_reader,
)
from torchtidy.dataflow.triangles import read_triangles

# Scores filled with this or less get no weight, as long as their row has another score.
HIDING_FILL = -1e4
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
class Step:
    """Something done to the scores. "hide" fills them where the mask is true, and "keep" where it is false."""

    action: Literal["scale", "add", "hide", "keep"]
    number: float = 1.0
    mask: Value | None = None


@dataclass(eq=False, kw_only=True)
class Attention(Kernel):
    query: Arranged
    key: Arranged
    value: Arranged
    product_batch: tuple[Size, ...]  # the leading dims to which those three broadcast
    batch: tuple[Size, ...]  # the same, grouped as they are where the masks apply
    steps: list[Step]  # in order, from the product of query and key to the softmax
    query_scales: list[
        tuple[str, Any]
    ]  # "mul" or "div" by a tensor or a number that is known only at run time
    dropout: float
    result_order: tuple[int, ...]  # from (batch..., queries, features) to the result
    is_causal: bool = False  # the one mask is shown to hide the future, and nothing else

    @property
    def scale(self) -> float:
        return prod(step.number for step in self.steps if step.action == "scale")

    @property
    def masks(self) -> list[Step]:
        """The masking steps, each with the number it has once all scaling is moved before them."""
        found, later = [], 1.0
        for step in reversed(self.steps):
            if step.action == "scale":
                later *= step.number
            else:
                found.append(Step(step.action, step.number * later, step.mask))
        return found[::-1]

    @property
    def may_be_causal(self) -> bool:
        """Whether the one mask, whose entries are not known, is a square that the whole batch shares."""
        masks = self.masks
        if self.is_causal or len(masks) != 1 or masks[0].action == "add" or masks[0].mask is None:
            return False
        mask, length = masks[0].mask, self.key.shape[-2]
        return bool(mask.shape[-2:] == (length, length) and mask.numel == length * length)

    @property
    def unfused_because(self) -> str | None:
        """Why the native op would run the same small ops, and a few more."""
        if self.result.device != "cpu":
            return None
        if self.dropout:
            return "no fused kernel on a CPU drops weights out"
        if self.result.requires_grad and any(step.mask and step.mask.requires_grad for step in self.steps):
            return "no fused kernel on a CPU gives the mask a gradient"
        if self.value.shape[-1] != self.key.shape[-1]:
            return "no fused kernel on a CPU takes values and keys of different widths"
        return None


@dataclass
class _Walk:
    """What has been gathered on the way from the softmax to the two products."""

    ops: list[Op]
    steps: list[Step] = field(default_factory=list)  # last first
    query_scales: list[tuple[str, Any]] = field(default_factory=list)
    batches: set[tuple[Size, ...]] = field(default_factory=set)  # of the scores, wherever they are masked
    assumed: dict[UnknownNumber, float] = field(default_factory=dict)
    dropout: float = 0.0

    def number(self, argument: Any, usual: float) -> float | None:
        if isinstance(argument, UnknownNumber):
            return self.assumed.setdefault(argument, usual)
        if isinstance(argument, Value):
            return literal(argument)
        return float(argument) if is_number(argument) else None


def find_attention(graph: Graph) -> Iterator[Attention]:
    for softmax in graph.named("softmax", "_softmax", "special_softmax"):
        attention = _around(softmax) if softmax.phase != "backward" and softmax.output.ndim > 1 else None
        if attention is not None and is_sealed(graph, attention.ops, attention.result):
            attention.is_causal = _is_causal(graph, attention)
            yield attention


def _is_causal(graph: Graph, attention: Attention) -> bool:
    masks = attention.masks
    if (
        len(masks) != 1
        or masks[0].mask is None
        or masks[0].mask.shape[-2:] != attention.anchor.output.shape[-2:]
    ):
        return False
    found = read_triangles(graph, masks[0].mask, attention.ops[-1])
    if found is None or masks[0].action == "add":
        return found is not None and found.past == 0 and found.future * masks[0].number <= HIDING_FILL
    return found == (masks[0].action == "keep", masks[0].action == "hide")


def _around(softmax: Op) -> Attention | None:
    walk = _Walk([softmax])
    key_dim = softmax.args["dim"] % softmax.output.ndim
    mixing = _down(walk, softmax.output, key_dim)
    scoring = mixing and _up(walk, _unshifted(walk, operand(softmax), key_dim), key_dim)
    if mixing is None or scoring is None or len(walk.batches) > 1:
        return None
    scores, key_dim = scoring
    mixed, side, mixed_key_dim = mixing

    # Name the dims of the scores: the softmax runs over the keys, and the queries are the other free dim.
    key_label = scores.result[key_dim]
    if (key_label in scores.labels[0]) == (key_label in scores.labels[1]):
        return None
    key_side = int(key_label in scores.labels[1])
    own = [label for label in scores.labels[1 - key_side] if label not in scores.labels[key_side]]
    features = [label for label in scores.labels[0] if label not in scores.result]
    if not own or len(features) != 1 or own[-1] not in scores.result:
        return None
    query_dim = scores.result.index(own[-1])
    last_two = (len(scores.result) - 2, len(scores.result) - 1)
    reshaped = any(op.name in RESHAPES for op in walk.ops)
    if (reshaped or walk.batches) and (query_dim, key_dim) != last_two:
        return None
    batch = [label for label in scores.result if label not in (own[-1], key_label)]
    query = _arrange(scores, 1 - key_side, batch, own[-1], features[0])
    key = _arrange(scores, key_side, batch, key_label, features[0])

    weights = mixed.labels[side]
    summed, kept = weights[mixed_key_dim], weights[-2 if reshaped else query_dim]
    batch = [label for label in weights if label not in (kept, summed)]
    columns = [label for label in mixed.labels[1 - side] if label not in weights]
    if len(columns) != 1 or sorted(mixed.result) != sorted([*batch, kept, *columns]):
        return None
    value = _arrange(mixed, 1 - side, batch, summed, columns[0])
    if query is None or key is None or value is None:
        return None
    scores_batch = [
        size for dim, size in enumerate(scores.op.output.shape) if dim not in (query_dim, key_dim)
    ]
    weights_batch = [mixed.operands[side].shape[weights.index(label)] for label in batch]
    result_batch = [mixed.op.output.shape[mixed.result.index(label)] for label in batch]
    if weights_batch != result_batch or (reshaped and weights_batch != scores_batch):
        return None

    query, key = _peel(walk, query), _peel(walk, key)
    attention = Attention(
        ops=in_order(walk.ops),
        anchor=softmax,
        result=mixed.op.output,
        assumed=walk.assumed,
        query=query,
        key=key,
        value=value,
        product_batch=tuple(scores_batch),
        batch=next(iter(walk.batches), tuple(scores_batch)),
        steps=walk.steps[::-1],
        query_scales=walk.query_scales,
        dropout=walk.dropout,
        result_order=tuple([*batch, kept, *columns].index(label) for label in mixed.result),
    )
    hides = all(step.number <= HIDING_FILL for step in attention.masks if step.action != "add")
    return attention if hides and 0 < attention.scale < inf else None


def _arrange(product: Product, side: int, batch: list[str], row: str, column: str) -> Arranged | None:
    labels = product.labels[side]
    # Batch dims may be missing only where broadcasting puts them back.
    wanted = [*batch[max(len(batch) + 2 - len(labels), 0) :], row, column]
    if sorted(wanted) != sorted(labels):
        return None
    return Arranged(product.operands[side], tuple(labels.index(label) for label in wanted))


def _passes_through(op: Op, key_dim: int) -> bool:
    """Whether the op leaves each row of scores as it is, regrouping the batch dims at most."""
    if op.name in RESHAPES:
        source = operand(op)
        return key_dim == -1 and op.output.dtype == source.dtype and op.output.shape[-2:] == source.shape[-2:]
    return op.name in ("clone", "contiguous", "alias") or is_plain_cast(op)


def _down(walk: _Walk, weights: Value, key_dim: int) -> tuple[Product, int, int] | None:
    """The product that applies the weights, their side in it, and their dim that it must sum over."""
    key_dim -= weights.ndim
    for _ in range(_MAX_STEPS):
        op = sole_reader(weights)
        if op is None:
            return None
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


def _unshifted(walk: _Walk, scores: Value, key_dim: int) -> Value:
    """The scores before their row maximum was taken off, which a softmax does not notice."""
    op = scores.producer
    if op is None or kind(op) != "sub" or not isinstance(op.args["other"], Value):
        return scores
    ops, peak = [op], op.args["other"].producer
    if peak is not None and peak.name == "detach":
        ops.append(peak)
        peak = operand(peak).producer
    if peak is None or peak.name not in ("amax", "max") or operand(peak) is not operand(op):
        return scores
    dim = peak.args.get("dim")
    dims = [dim] if isinstance(dim, int) else dim or []
    if [d % scores.ndim for d in dims] != [key_dim] or not peak.args["keepdim"]:
        return scores
    walk.ops += [*ops, peak]
    unshifted: Value = operand(op)
    return unshifted


def _up(walk: _Walk, scores: Value, key_dim: int) -> tuple[Product, int] | None:
    """The product that makes the scores, and the dim of its result that holds the keys."""
    key_dim -= scores.ndim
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


def _take_addend(walk: _Walk, op: Op) -> bool:
    if op.name != "baddbmm":
        return True
    beta, alpha = walk.number(op.args["beta"], 1), walk.number(op.args["alpha"], 1)
    if beta is None or alpha is None:
        return False
    if beta:
        _mask(walk, op, Step("add", beta, operand(op)))
    walk.steps.append(Step("scale", alpha))
    return True


def _mask(walk: _Walk, op: Op, step: Step) -> None:
    walk.steps.append(step)
    walk.batches.add(op.output.shape[:-2])


def _undo_step(walk: _Walk, op: Op) -> Value | None:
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
        _mask(walk, op, Step("add", weight if name == "add" else -weight, mask))
        return scores
    if name == "masked_fill":
        scores, fill, action, mask = operand(op), op.args["value"], "hide", op.args["mask"]
    elif name == "where" and len(op.args) == 3:
        mask, scores, fill = op.args.values()
        action = "keep"
        if not isinstance(scores, Value) or not scores.ndim:
            scores, fill, action = fill, scores, "hide"
    else:
        return None
    number = walk.number(fill, -inf)
    if number is None or not isinstance(scores, Value) or mask.dtype != "bool":
        return None
    _mask(walk, op, Step("hide" if action == "hide" else "keep", number, mask))
    return scores


def _undo_scale(walk: _Walk, op: Op) -> Value | None:
    scaled, factor = operand(op), op.args["other"]
    if kind(op) == "mul" and not (isinstance(scaled, Value) and scaled.ndim):
        scaled, factor = factor, scaled
    if not isinstance(scaled, Value) or op.args.get("rounding_mode") is not None:
        return None
    number = walk.number(factor, 0.125 if kind(op) == "mul" else 8.0)
    if number is not None and 0 < number < inf:
        walk.steps.append(Step("scale", number if kind(op) == "mul" else 1 / number))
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
        if op is None or len(scores.users) != 1:
            return False
        if read_product(op) is not None:
            return True
        same = [value for value in op.inputs if value.numel == scores.numel and value.is_floating]
        if not same:
            return False
        scores = same[0]
    return False


def _peel(walk: _Walk, arranged: Arranged) -> Arranged:
    """Take in the transposes and the scaling that were applied to the query or the key for this product alone."""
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
