"""Rules for the ops that layers are made of, where the way to batch them decides the speed."""

from math import prod
from string import ascii_letters

from torchtidy.fx.editor import Editor
from torchtidy.fx.emitting import cast, reshape
from torchtidy.graph.ops import Op, Size, Value

from .rules import Arguments, Result, call, lane_count, only_first, rule
from .shapes import Batch, aligned, in_every_lane, move_dim


@rule("linear")
def _linear(edit: Editor, op: Op, args: Arguments) -> Result:
    source, weight, bias = args["input"], args["weight"], args["bias"]
    if op.args["weight"].ndim != 2 or (bias is not None and op.args["bias"].ndim != 1):
        return None
    count, outputs = lane_count(args), op.output.shape[-1]
    if only_first(args):
        place = _place_in_memory(edit, source, kept=1)
        (result,) = call(edit, op, {**args, "input": move_dim(edit, source.value, 0, place)})
        return move_dim(edit, result, place, 0)
    weights = in_every_lane(edit, weight, count)
    biases = None if bias is None else in_every_lane(edit, bias, count)
    if not isinstance(source, Batch):
        wide = edit.call(
            "linear",
            source,
            reshape(edit, weights, (count * outputs, source.shape[-1])),
            None if biases is None else reshape(edit, biases, (count * outputs,)),
        )
        return move_dim(edit, reshape(edit, wide, (*source.shape[:-1], count, outputs)), source.ndim - 1, 0)
    rows = reshape(edit, source.value, (count, prod(source.shape[:-1]), source.shape[-1]))
    weights = edit.call("transpose.int", weights, 1, 2)
    if biases is None:
        result = edit.call("bmm", rows, weights)
    else:
        result = edit.call("baddbmm", reshape(edit, biases, (count, 1, outputs)), rows, weights)
    return reshape(edit, result, (count, *op.output.shape))


@rule("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot")
def _matmul(edit: Editor, op: Op, args: Arguments) -> Result:
    left, right = args.values()
    return reshape(edit, _product(edit, left, right), (lane_count(args), *op.output.shape))


@rule("addmm")
def _addmm(edit: Editor, op: Op, args: Arguments) -> Result:
    bias, left, right = args["self"], args["mat1"], args["mat2"]
    if (args["alpha"], args["beta"]) != (1, 1) or not (isinstance(left, Batch) or isinstance(right, Batch)):
        return None
    return edit.call(
        "add.Tensor", _product(edit, left, right), aligned(edit, bias, 2) if isinstance(bias, Batch) else bias
    )


@rule("outer")
def _outer(edit: Editor, op: Op, args: Arguments) -> Result:
    left, right = (in_every_lane(edit, given, lane_count(args)) for given in args.values())
    return edit.call("mul.Tensor", edit.call("unsqueeze", left, 2), edit.call("unsqueeze", right, 1))


@rule("einsum")
def _einsum(edit: Editor, op: Op, args: Arguments) -> Result:
    equation = _batched_equation(args["equation"], [isinstance(given, Batch) for given in args["tensors"]])
    tensors = [given.value if isinstance(given, Batch) else given for given in args["tensors"]]
    return None if equation is None else edit.repeat(op, equation=equation, tensors=tensors)


def _batched_equation(equation: str, batched: list[bool]) -> str | None:
    """An einsum's equation with a letter for the lanes, on the result and on the operands that have them."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    lane = next((letter for letter in "n" + ascii_letters if letter not in operands), None)
    if not arrow or lane is None:
        return None
    terms = (lane * has_lanes + term for term, has_lanes in zip(operands.split(","), batched, strict=True))
    return f"{','.join(terms)}->{lane}{result}"


def _product(edit: Editor, left: Batch | Value, right: Batch | Value) -> Value:
    """A matmul in every lane, perhaps with more dims of size one than it should have."""
    if isinstance(left, Batch) and isinstance(right, Value) and right.ndim <= 2:
        place = _place_in_memory(edit, left, kept=1)
        return move_dim(edit, edit.call("matmul", move_dim(edit, left.value, 0, place), right), place, 0)
    if isinstance(left, Value) and isinstance(right, Batch) and left.ndim == 2 and len(right.shape) == 1:
        return edit.call("linear", right.value, left)
    if isinstance(left, Value) and isinstance(right, Batch) and len(right.shape) == 2:
        # One wide product, where broadcasting would copy the shared operand for each lane.
        inner, outer = right.shape
        wide = reshape(edit, move_dim(edit, right.value, 0, 1), (inner, right.count * outer))
        result = reshape(edit, edit.call("matmul", left, wide), (*left.shape[:-1], right.count, outer))
        return move_dim(edit, result, left.ndim - 1, 0)
    shapes = (
        left.shape if len(left.shape) > 1 else (1, *left.shape),
        right.shape if len(right.shape) > 1 else (*right.shape, 1),
    )
    rank = max(map(len, shapes))
    return edit.call(
        "matmul", _as_matrices(edit, left, shapes[0], rank), _as_matrices(edit, right, shapes[1], rank)
    )


def _as_matrices(edit: Editor, operand: Batch | Value, shape: tuple[Size, ...], rank: int) -> Value:
    if isinstance(operand, Batch):
        return reshape(edit, operand.value, (operand.count, *[1] * (rank - len(shape)), *shape))
    return reshape(edit, operand, shape)


@rule("layer_norm", "rms_norm")
def _norm(edit: Editor, op: Op, args: Arguments) -> Result:
    source = args["input"]
    if not isinstance(source, Batch):
        return None
    place = _place_in_memory(edit, source, kept=len(args["normalized_shape"]))
    affine = {name: args[name] for name in ("weight", "bias") if args.get(name) is not None}
    separate = {} if only_first(args) else affine
    (result,) = call(
        edit, op, {**args, **dict.fromkeys(separate), "input": move_dim(edit, source.value, 0, place)}
    )
    result = move_dim(edit, result, place, 0)
    for name, given in separate.items():
        operand = aligned(edit, given, op.output.ndim) if isinstance(given, Batch) else given
        result = edit.call("mul.Tensor" if name == "weight" else "add.Tensor", result, operand)
    return cast(edit, result, op.output.dtype)


@rule("scaled_dot_product_attention")
def _attention(edit: Editor, op: Op, args: Arguments) -> Result:
    """The lanes become heads. The fused kernels need exactly four dims, and `vmap` has no rule for them."""
    count, rank, mask = lane_count(args), op.output.ndim, args["attn_mask"]
    names = ["query", "key", "value"]
    if any(op.args[name].shape[:-2] != op.output.shape[:-2] for name in names) or args.get("enable_gqa"):
        return None
    ready = {name: in_every_lane(edit, args[name], count) for name in names}
    batch = op.output.shape[:-2]
    if isinstance(mask, Batch):
        ready["attn_mask"] = aligned(edit, mask, rank)
    elif mask is not None and prod(mask.shape[:-2]) == 1:
        args = {**args, "attn_mask": reshape(edit, mask, mask.shape[-2:])}
    elif mask is not None:
        ready["attn_mask"] = aligned(edit, Batch(in_every_lane(edit, mask, count)), rank)
    if rank != 3:
        for name, value in ready.items():
            full = edit.call("expand", value, [count, *batch, *value.shape[-2:]])
            ready[name] = reshape(edit, full, (count, prod(batch), *value.shape[-2:]))
    (result,) = call(edit, op, {**args, **ready})
    return reshape(edit, result, (count, *op.output.shape))


@rule(*(f"{name}{dims}d" for name in ("conv", "conv_transpose") for dims in (1, 2, 3)))
def _convolution(edit: Editor, op: Op, args: Arguments) -> Result:
    source = only_first(args)
    if source is None:
        return None
    sample = source.shape[1 - args["weight"].ndim :]
    samples = source.count * prod(source.shape[: -len(sample)])
    (result,) = call(edit, op, {**args, "input": reshape(edit, source.value, (samples, *sample))})
    return reshape(edit, result, (source.count, *op.output.shape))


@rule(*(f"{name}_pool{dims}d" for name in ("max", "avg", "adaptive_avg") for dims in (1, 2, 3)), "group_norm")
def _by_sample(edit: Editor, op: Op, args: Arguments) -> Result:
    """These treat each entry of their first dim by itself, so the lanes can join it."""
    source = only_first(args)
    if source is None:
        return None
    merged = reshape(edit, source.value, (source.count * source.shape[0], *source.shape[1:]))
    (result,) = call(edit, op, {**args, next(iter(args)): merged})
    return reshape(edit, result, (source.count, *op.output.shape))


def _place_in_memory(edit: Editor, batch: Batch, kept: int) -> int:
    """Where the lanes lie among the dims before the last `kept`. Put there, dense rows need no copy."""
    lanes, *others = (edit.graph.hint(stride) for stride in batch.value.stride[: batch.value.ndim - kept])
    return sum(stride > lanes for stride in others)
