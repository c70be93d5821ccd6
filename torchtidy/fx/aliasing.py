"""Which values share memory, and which of them autograd keeps for backward."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from torchtidy.fx.calls import FUNCTION
from torchtidy.graph.families import JOINS, MULTI_VIEWS
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import is_view_of, maker_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SAVE_NO_INPUT = JOINS | _names(
    "add add_ clone contiguous copy_ exp flatten flip index_select log_softmax mean neg relu repeat reshape "
    "roll rsub sigmoid softmax sub sub_ sum tanh to"
)
_SAVE_RESULT = {FUNCTION} | _names(
    "amax amin cumprod exp exp2 expm1 log_softmax logsumexp linalg_vector_norm norm pow prod reciprocal relu "
    "rsqrt scaled_dot_product_attention sigmoid softmax sqrt std tan tanh"
)


def is_multi_view(value: Value) -> bool:
    while value.producer is not None and is_view_of(value, value.producer):
        if value.producer.name in MULTI_VIEWS:
            return True
        value = value.producer.inputs[0]
    return False


def is_saved_by_maker(value: Value) -> bool:
    maker = maker_of(value)
    return maker is not None and maker.name in _SAVE_RESULT


def saves_inputs(op: Op) -> bool:
    if not op.grad_enabled or not any(value.requires_grad for value in op.outputs):
        return False
    is_view = not op.writes and is_view_of(op.output, op)
    is_scaling = op.name in ("mul", "div") and op.inputs == [op.args["self"]]
    return not (is_view or is_scaling or op.name in _SAVE_NO_INPUT)


def may_overlap(first: Value, second: Value) -> bool:
    """Whether two values on one storage can have an element in common."""
    if first.producer is second.producer and first.producer and first.producer.name in MULTI_VIEWS:
        return False
    numbers = [size for value in (first, second) for size in (*value.shape, *value.stride, value.offset)]
    if first.dtype != second.dtype or not all(isinstance(number, int) for number in numbers):
        return True
    # NumPy compares addresses and reads nothing, so one byte can stand for the whole storage.
    memory = as_strided(np.zeros(1, np.uint8), (max(first.offset, second.offset) + 1,), (1,))
    mine, theirs = (as_strided(memory[v.offset :], v.shape, v.stride) for v in (first, second))
    return np.shares_memory(mine, theirs)
