from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.costs.op_sizes import saved_by_shrinking
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import kind
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.general import GeneralRule, is_costly, model_call

_LEAST_PADDED = 1 / 3  # of the length; rounding up to a multiple, or a short batch now and then, is less
_ATTENTION = frozenset(
    {
        "scaled_dot_product_attention",
        "softmax",
        "_transformer_encoder_layer_fwd",
        "_native_multi_head_attention",
    }
)
_FARTHEST_FROM_ATTENTION = 16  # ops


@dataclass
class Padded:
    mask: Value
    columns: int
    ops: list[Op]


class Padding(GeneralRule[Padded]):
    """A batch is padded far beyond its longest sequence.

    ## Why it is slow

    The mask hides padding from attention, but every layer still computes it, forward and backward.

    ## Example

    ```python
    batch = tokenizer(texts, padding="max_length", max_length=512, return_tensors="pt")
    ```

    ## Fix

    Pad each batch to its own longest sequence.

    ```python
    batch = tokenizer(texts, padding="longest", return_tensors="pt")
    ```

    Dropout then draws other numbers, and a loss or a pooling that counts the padding changes. Compiled code
    and CUDA graphs want few shapes: there, pad to a multiple, such as 64. The finding rests on one batch.
    """

    slug = "padding"
    title = "Work on padding"
    safety = "changes-training"

    def find(self, graph: Graph) -> Iterator[Padded]:
        reported: set[Op] = set()
        for mask in (*graph.inputs, *(value for op in graph.ops for value in op.outputs)):
            columns = mask.contents.padded_columns if mask.contents else 0
            if not columns or mask.ndim != 2 or columns < _LEAST_PADDED * mask.shape[1]:
                continue
            attention = _attention_under(mask)
            if attention is not None and attention not in reported:
                ops = _on_every_position(attention, mask.shape[0] * mask.shape[1])
                reported.update(ops)
                yield Padded(mask, columns, ops)

    def describe(self, found: Padded, run: Run) -> Match | None:
        length = found.mask.shape[1]
        saving_s = saved_by_shrinking(run, found.ops, 1 - found.columns / length)
        if not is_costly(run, saving_s):
            return None
        return Match(
            message=f"{found.columns:,} of {length:,} positions are padding in every row of the batch.",
            fix=f"# Pad each batch only to its longest sequence, which here is {length - found.columns:,}.",
            ops=found.ops,
            site=model_call(
                next((op for op in found.ops if any(map(_is_weight, op.inputs))), found.ops[0]).site
            ),
            evidence="likely",
            modelled_s=saving_s,
            basis="the ops on those sequences, at the length of the longest",
        )


def _attention_under(mask: Value) -> Op | None:
    reached = [mask]
    for _ in range(_FARTHEST_FROM_ATTENTION):
        users = list(dict.fromkeys(op for value in reached for op in value.users))
        if found := next((op for op in users if kind(op) in _ATTENTION), None):
            return found
        masking = (op for op in users if not any(value.is_parameter for value in op.inputs))
        reached = [value for op in masking for value in op.outputs]
    return None


def _on_every_position(start: Op, positions: int) -> list[Op]:
    """The ops joined to this one by activations that hold a whole number of elements for each position."""
    found, pending = {start}, [start]
    while pending:
        op = pending.pop()
        for value in (*op.inputs, *op.outputs):
            if value.numel % positions == 0 and not _is_weight(value):
                linked = (each for each in (value.producer, *value.users) if each and each not in found)
                pending += (new := [each for each in linked if each.phase == "forward"])
                found.update(new)
    return sorted(found, key=lambda op: op.index)


def _is_weight(value: Value) -> bool:
    return value.is_parameter or value.is_buffer
