"""How a value lies in memory."""

from collections.abc import Iterable, Sequence

from torchtidy.graph.ops import Size, Value


def same_strides(first: Value, second: Value) -> bool:
    return has_strides(first, second.stride)


def has_strides(value: Value, strides: Sequence[Size]) -> bool:
    """Leaves out the strides that no element depends on."""
    triples = zip(value.shape, value.stride, strides, strict=True)
    return 0 in value.shape or all(size == 1 or _is_equal(mine, theirs) for size, mine, theirs in triples)


def is_contiguous(value: Value) -> bool:
    return has_strides(value, dense_strides(value, range(value.ndim)))


def dense_strides(value: Value, order: Iterable[int]) -> tuple[Size, ...]:
    """The strides that leave no gaps, with the dims in this order from outermost to innermost."""
    strides, step = [1] * value.ndim, 1
    for dim in reversed(list(order)):
        strides[dim], step = step, step * value.shape[dim]
    return tuple(strides)


def _is_equal(first: Size, second: Size) -> bool:
    if first == second or (isinstance(first, int) and isinstance(second, int)):
        return bool(first == second)
    # A symbolic stride has `Max(1, size)` for a size, which differs from it only in an empty tensor.
    difference = (first - second).replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args,
        lambda part: next(size for size in part.args if size != 1),
    )
    return bool(difference.expand() == 0)
