"""Attention written as a product, a softmax and another product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, prod
from typing import Any

from torchtidy.graph.families import RESHAPES
from torchtidy.graph.ops import Graph, Size
from torchtidy.graph.products import Product
from torchtidy.graph.regions import in_order, is_sealed

from .attention_walk import Arranged, ScoreOp, ScorePath, down, peel, up
from .formulas import HandWritten
from .softmaxes import Softmax, find_softmaxes
from .triangles import read_triangles

# Scores filled with this or less are meant to get no weight.
HIDING_FILL = -1e4


def hides_any_score(fill: float, dtype: str) -> bool:
    """Whether scores that could outweigh a fill would have no digit left for a softmax to work with."""
    return fill <= -(2.0**52 if dtype == "float64" else 2.0**23)


@dataclass(eq=False, kw_only=True)
class Attention(HandWritten):
    query: Arranged
    key: Arranged
    value: Arranged
    product_batch: tuple[Size, ...]  # the leading dims to which those three broadcast
    batch: tuple[Size, ...]  # the same, grouped as they are where the masks apply
    steps: list[ScoreOp]  # in order, from the product of query and key to the softmax
    query_scales: list[tuple[str, Any]]  # "mul" or "div", by what is known only at run time
    dropout: float
    result_order: tuple[int, ...]  # from (batch..., queries, features) to the result
    is_causal: bool = False  # the one mask is shown to hide the future, and nothing else

    @property
    def scale(self) -> float:
        return prod(step.number for step in self.steps if step.action == "scale")

    @property
    def masks(self) -> list[ScoreOp]:
        """The masking steps, each with the number it has once all scaling is moved before them."""
        found, later = [], 1.0
        for step in reversed(self.steps):
            if step.action == "scale":
                later *= step.number
            else:
                found.append(ScoreOp(step.action, step.number * later, step.mask))
        return found[::-1]

    @property
    def has_weak_fill(self) -> bool:
        """Whether a hidden score could get weight after all, beside scores that are large enough."""
        dtype = self.anchor.output.dtype
        return any(step.action != "add" and not hides_any_score(step.number, dtype) for step in self.masks)

    @property
    def may_be_causal(self) -> bool:
        """Whether the one mask, whose entries are not known, is a square that the whole batch shares."""
        masks = self.masks
        if self.is_causal or len(masks) != 1 or masks[0].mask is None or masks[0].mask.requires_grad:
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


def find_attention(graph: Graph) -> Iterator[Attention]:
    for softmax in graph.shared(find_softmaxes):
        attention = _around(graph, softmax) if softmax.source.ndim > 1 else None
        if attention is not None and is_sealed(graph, attention.ops, attention.result, attention.idle):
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
        dtype = attention.anchor.output.dtype
        return (
            found is not None and found.past == 0 and hides_any_score(found.future * masks[0].number, dtype)
        )
    return not attention.has_weak_fill and found == (masks[0].action == "keep", masks[0].action == "hide")


def _around(graph: Graph, softmax: Softmax) -> Attention | None:
    walk = ScorePath(graph, list(softmax.ops))
    mixing = down(walk, softmax.last.output, softmax.dim)
    scoring = mixing and up(walk, softmax.source, softmax.dim)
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

    query, key = peel(walk, query), peel(walk, key)
    attention = Attention(
        ops=in_order(walk.ops),
        anchor=softmax.last,
        idle=walk.idle,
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
