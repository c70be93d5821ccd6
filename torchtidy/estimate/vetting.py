"""What a recipe from someone else's report may do: listed tensor arithmetic, within limits."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torchtidy import compat
from torchtidy.errors import TorchtidyError
from torchtidy.estimate.recipe import Recipe, RecipeOp
from torchtidy.fx.calls import operator_for, schema_of
from torchtidy.graph import families
from torchtidy.measure.footprint import tensors_in
from torchtidy.measure.sandbox import free_bytes
from torchtidy.measure.stand_ins import TensorSpec

_MOST_OPS, _MOST_TENSORS, _MOST_DIMS, _MOST_ELEMENTS = 100_000, 500_000, 32, 2**32
_COPIES_HELD = 4  # values and gradients, before and after the pass

# Besides those that torch tags as pointwise. The in-place form of each is allowed too.
_LISTED = frozenset(
    """
    alias detach lift_fresh expand expand_as broadcast_to broadcast_tensors movedim moveaxis diagonal unfold
    ravel contiguous clone copy fill zero resolve_neg resolve_conj atleast_1d atleast_2d atleast_3d meshgrid
    view_as_real view_as_complex real imag complex polar mH is_nonzero equal isclose allclose isin is_pinned
    arange linspace logspace eye empty zeros ones full scalar_tensor empty_like new_empty
    rand randn randint randperm rand_like randn_like randint_like normal uniform bernoulli multinomial
    bartlett_window blackman_window hamming_window hann_window kaiser_window tril_indices triu_indices
    cauchy geometric log_normal random poisson mode nanmedian quantile special_ndtr soft_margin_loss
    linalg_inv linalg_solve linalg_solve_triangular linalg_cholesky linalg_det linalg_matrix_norm
    exponential dropout native_dropout feature_dropout
    repeat repeat_interleave tile flip roll rot90 pad constant_pad_nd tril triu diag diag_embed diagflat
    pixel_shuffle pixel_unshuffle im2col col2im one_hot embedding trace fill_diagonal
    index index_select index_put _index_put_impl index_add index_copy index_fill gather take take_along_dim
    scatter scatter_add scatter_reduce masked_fill masked_select masked_scatter where nonzero nonzero_numpy
    sum nansum mean nanmean prod max min amax amin aminmax argmax argmin all any std var std_mean var_mean
    median norm linalg_norm linalg_vector_norm frobenius_norm logsumexp count_nonzero cumsum cumprod cummax
    cummin logcumsumexp diff sort argsort topk kthvalue bincount bucketize searchsorted _unique2
    linear bilinear addmm baddbmm addbmm addmv mv dot vdot inner outer einsum tensordot kron cross
    linalg_cross cdist dist pairwise_distance cosine_similarity
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    layer_norm native_layer_norm rms_norm group_norm batch_norm instance_norm scaled_dot_product_attention
    softmax log_softmax _log_softmax glu gelu silu mish relu relu6 leaky_relu prelu elu selu celu softplus
    hardtanh hardsigmoid hardswish log_sigmoid threshold gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d upsample_nearest1d upsample_nearest2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d grid_sampler affine_grid_generator
    cross_entropy_loss nll_loss nll_loss_nd binary_cross_entropy binary_cross_entropy_with_logits mse_loss
    l1_loss smooth_l1_loss huber_loss kl_div margin_ranking_loss cosine_embedding_loss triplet_margin_loss
    fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2
    eq ne lt le gt ge floor_divide rsub clip square absolute __and__ __or__ __xor__ __iand__ __ior__
    """.split()  # noqa: SIM905
).union(
    *(families.CASTS, families.MATMULS, families.READS, families.RESHAPES, families.TRANSPOSES),
    *(families.CUTS, families.JOINS, families.TEMPLATES, families.SYNONYMS),
)
_PLAIN_TEXT = re.compile(r"[\w ,.:>-]{0,200}", re.ASCII)  # a dtype, a device, a mode or an einsum's equation


def _refusal(why: str) -> TorchtidyError:
    return TorchtidyError(f"these shapes are refused: {why}")


def vet(recipe: Recipe, device: str) -> None:
    """Raise unless the recipe is made of allowed ops, and its inputs fit on the device."""
    if len(recipe.calls) > _MOST_OPS:
        raise _refusal(f"they hold over {_MOST_OPS:,} ops")
    if len(recipe.inputs) + sum(abs(call.results) for call in recipe.calls) > _MOST_TENSORS:
        raise _refusal(f"they hold over {_MOST_TENSORS:,} tensors")
    made = 0
    for call in recipe.calls:
        _vet_op(call, range(-made, len(recipe.inputs)))
        made += max(call.results, 0)
    is_linked = all(-made <= output.at < 0 for output in recipe.outputs)
    if not is_linked or not all(0 <= position < len(recipe.inputs) for position in recipe.written):
        raise _refusal("they refer to a tensor that they do not hold")
    if recipe.autocast not in (None, "float16", "bfloat16"):
        raise _refusal("their autocast dtype is not a half type")
    _require_room(sum(map(_input_bytes, recipe.inputs)), free_bytes(device))


def _vet_op(call: RecipeOp, known: range) -> None:
    op = _allowed_operator(call.name, call.overload)
    if op is None:
        raise _refusal(f"{call.name[:60]!a} is not among the tensor ops that a report may run")
    if list(call.args) != [argument.name for argument in schema_of(op).arguments]:
        raise _refusal(f"{call.name} takes other arguments in torch {torch.__version__}")
    for given in _leaves(list(call.args.values())):
        if isinstance(given, dict):
            is_valid = type(given.get("at")) is int and given["at"] in known
        elif isinstance(given, str):
            is_valid = bool(_PLAIN_TEXT.fullmatch(given))
        else:
            is_valid = given is None or isinstance(given, (int, float))
        if not is_valid:
            raise _refusal(f"an argument of {call.name} is neither a tensor of theirs nor a plain value")
    pieces = call.args.get("chunks", call.args.get("sections"))
    if isinstance(pieces, int) and pieces > _MOST_TENSORS:
        raise _refusal(f"{call.name} would give {pieces:,} tensors")


@cache
def _allowed_operator(name: str, overload: str) -> Any:
    if not (name.isidentifier() and hasattr(getattr(torch.ops.aten, name, None), "overloads")):
        return None
    if overload not in getattr(torch.ops.aten, name).overloads():
        return None
    op = operator_for(name, overload)
    plain = name.removeprefix("_foreach_")
    plain = plain if plain.endswith("__") else plain.removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None)
    is_pointwise = packet is not None and any(
        torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads()
    )
    writes_elsewhere = any(argument.written for argument in schema_of(op).arguments[1:])
    return op if (plain in _LISTED or is_pointwise) and not writes_elsewhere else None


def _leaves(given: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(given, list) and depth < 2:
        for item in given:
            yield from _leaves(item, depth + 1)
    else:
        yield given


def _input_bytes(spec: TensorSpec) -> int:
    dtype = vars(torch).get(spec.dtype)
    is_valid = (
        isinstance(dtype, torch.dtype)
        and _PLAIN_TEXT.fullmatch(spec.device)
        and len(spec.shape) == len(spec.stride) <= _MOST_DIMS
        and min((*spec.shape, *spec.stride), default=0) >= 0
        and -(2**63) < spec.low < spec.high < 2**63
    )
    if not is_valid:
        raise _refusal("an input has an impossible dtype, device, layout or range")
    _require_few(math.prod(spec.shape))
    return spec.extent * int(getattr(dtype, "itemsize", 1))


def _require_few(elements: float) -> None:
    if elements > _MOST_ELEMENTS:
        raise _refusal(f"a tensor would have over {_MOST_ELEMENTS:,} elements")


def _require_room(size: float, free: int | None) -> None:
    if free is not None and _COPIES_HELD * size > free:
        needed = _COPIES_HELD * size / 2**20
        raise _refusal(f"they need about {needed:,.0f} MiB, and {free / 2**20:,.0f} MiB are free")


class SizeLimit(compat.dispatch_mode_base()):  # type: ignore[misc]
    """Refuses an op whose results would be too large, before it runs. Some sizes depend on values."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._free = free_bytes(device)
        self._bytes = 0
        self._known: dict[str, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta = map_aggregate((args, kwargs or {}), _on_meta)
        key = repr((op, map_aggregate(on_meta, lambda x: (x.shape, x.dtype) if torch.is_tensor(x) else x)))
        if key not in self._known:
            self._known[key] = _result_bytes(op, *on_meta)
        self._bytes += self._known[key]
        if schema_of(op).name in ("bincount", "repeat_interleave") and args[0].numel():  # sized by values
            elements = max([float(args[0].double().sum()), *(n for n in args[1:] if isinstance(n, int))])
            self._bytes += 8 * int(elements)
        _require_room(self._bytes, self._free)
        return op(*args, **(kwargs or {}))


def _on_meta(given: Any) -> Any:
    if isinstance(given, torch.Tensor):
        return torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device="meta")
    if isinstance(given, torch.Generator):
        return None
    return torch.device("meta") if isinstance(given, torch.device) else given


def _result_bytes(op: Any, args: Any, kwargs: dict[str, Any]) -> int:
    schema = schema_of(op)
    bound = schema.bind(args, kwargs)
    if schema.name in ("unbind", "split", "unsafe_split") and bound["self"].ndim:
        step = bound.get("split_size", 1)
        if isinstance(step, int) and bound["self"].size(bound["dim"]) > _MOST_TENSORS * max(step, 1):
            raise _refusal(f"{schema.name} would give over {_MOST_TENSORS:,} tensors")
    # Where only the values tell, as for `nonzero`, it is at most an index for each dim of each element.
    sizes = [(tensor.numel(), 8 * tensor.numel() * tensor.ndim) for tensor in tensors_in(args)]
    with suppress(RuntimeError, IndexError):
        sizes = [(tensor.numel(), tensor.nbytes) for tensor in tensors_in(op(*args, **kwargs))]
    _require_few(max((elements for elements, _ in sizes), default=0))
    return 0 if schema.returns_alias else sum(size for _, size in sizes)
