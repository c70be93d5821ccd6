"""Products of two tensors in one form, whether they were written with `matmul`, `bmm` or `einsum`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from torchtidy.graph.families import MATMULS
from torchtidy.graph.ops import Op, Value


@dataclass(frozen=True)
class Product:
    """As in `einsum`: each dim has a label, and labels that the result lacks are summed over."""

    op: Op
    operands: list[Value]
    labels: list[list[str]]  # of each operand
    result: list[str]


def read_product(op: Op) -> Product | None:
    """The op as a product. For `baddbmm`, that leaves out the addend and the factors."""
    if op.opaque:
        return None
    if op.name == "einsum" and len(op.inputs) == 2:
        equation = op.args["equation"].replace(" ", "")
    elif op.name in MATMULS or op.name == "baddbmm":
        equation = "...ij,...jk->...ik"
    else:
        return None
    operands = op.inputs[-2:]
    left, arrow, right = equation.partition("->")
    if not arrow:
        once = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
        right = "..." + "".join(once)
    labels = [_labels(term, value.ndim) for term, value in zip(left.split(","), operands, strict=True)]
    result = _labels(right, op.output.ndim)
    for names, value in zip([*labels, result], [*operands, op.output], strict=True):
        if len(set(names)) != len(names) or len(names) != value.ndim:
            return None
    return Product(op, operands, labels, result)


def _labels(term: str, ndim: int) -> list[str]:
    head, dots, tail = term.partition("...")
    # Dims under the dots broadcast, so they are numbered from the right.
    unnamed = range(ndim - len(head) - len(tail) if dots else 0, 0, -1)
    return [*head, *map(str, unnamed), *tail]
