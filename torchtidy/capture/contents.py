"""Takes small summaries of a tensor's values, unseen by the profiler and by the user's modes."""

import torch

from torchtidy import compat
from torchtidy.graph.contents import Contents

_SAMPLE = 2**14  # elements
_LARGEST_MASK = 2**20
_SHORTEST_ROW = 16
_SMALLEST_FILTER = 5


def may_be_remarkable(tensor: torch.Tensor) -> bool:
    """Of the tensors that exist before a step: weights, sparse matrices and what could be a filter."""
    if type(tensor) is not torch.Tensor:
        return type(tensor) is torch.nn.Parameter
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.layout == torch.sparse_coo
    return _is_shaped_like_a_filter(tensor)


def contents_of(tensor: torch.Tensor, *, is_input: bool) -> Contents | None:
    """None where there is nothing to remark. Only a module's inputs are read from a device, which waits."""
    with compat.without_torch_function():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or compat.is_wrapped(tensor):
            return None
        if tensor.layout == torch.sparse_coo:
            with compat.without_dispatch_modes():
                return Contents(nonzeros=compat.stored_elements(tensor))
        may_be_mask = is_input and _is_shaped_like_a_mask(tensor)
        if not _can_be_read(tensor) or not (may_be_mask or (tensor.is_cpu and tensor.is_floating_point())):
            return None
        with compat.without_dispatch_modes(), torch.no_grad():
            plain = tensor.detach()
            found = Contents(
                denormal_share=_denormal_share(plain),
                is_separable=not is_input and not tensor.requires_grad and _is_separable(plain),
                padded_columns=_padded_columns(plain) if may_be_mask else 0,
            )
    return found if found != Contents() else None


def _can_be_read(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return False
    if not (tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())):
        return False
    # Sharding frees a parameter's memory and leaves its shape.
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().nbytes() > (tensor.storage_offset() + last) * tensor.element_size()


def _is_shaped_like_a_mask(tensor: torch.Tensor) -> bool:
    if tensor.is_nested or tensor.dim() != 2 or tensor.dtype not in (torch.bool, torch.int64, torch.int32):
        return False
    return tensor.size(1) >= _SHORTEST_ROW and tensor.numel() <= _LARGEST_MASK


def _denormal_share(tensor: torch.Tensor) -> float:
    if not tensor.is_cpu or tensor.dtype not in (torch.float32, torch.float64) or not tensor.is_contiguous():
        return 0.0
    # An odd stride, so that the sample does not keep to a few columns.
    size = tensor.view(-1)[:: tensor.numel() // _SAMPLE | 1].abs()
    return float(((size > 0) & (size < torch.finfo(size.dtype).tiny)).sum()) / len(size)


def _is_shaped_like_a_filter(tensor: torch.Tensor) -> bool:
    is_planar = tensor.dim() == 2 or (tensor.dim() == 4 and tensor.size(1) == 1)
    return is_planar and _SMALLEST_FILTER <= tensor.size(-1) == tensor.size(-2) and tensor.numel() <= _SAMPLE


def _is_separable(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not _is_shaped_like_a_filter(tensor):
        return False
    filters = tensor.reshape(-1, *tensor.shape[-2:]).double()
    # Of a matrix of rank one, all rows are parallel: its Gram matrix has the square of its trace as norm.
    gram, energy = filters @ filters.mT, filters.square().sum((1, 2))
    return bool(((energy > 0) & (gram.square().sum((1, 2)) > (1 - 1e-10) * energy.square())).all())


def _padded_columns(mask: torch.Tensor) -> int:
    mask = mask.cpu()
    if mask.dtype != torch.bool and not bool(((mask == 0) | (mask == 1)).all()):
        return 0
    # By convention, a bool mask is true on the padding, and an integer one is 0 there.
    is_padding = mask if mask.dtype == torch.bool else mask == 0
    used = (~is_padding).any(0).nonzero()
    if mask.dtype == torch.bool and bool(mask[:, 0].all()):  # true on the tokens, which come first
        used = mask.any(0).nonzero()
    return mask.size(1) - int(used[-1] - used[0] + 1) if len(used) else 0
