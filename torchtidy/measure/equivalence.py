"""Whether two functions do the same: values, gradients, aliasing, changes to inputs and the random stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torchtidy.measure.random_streams import forked, random_state


@dataclass
class Observation:
    """All that a caller can see of one call."""

    outputs: list[Any]
    inputs: list[Any]  # after the call
    gradients: list[torch.Tensor | None]
    random_state: torch.Tensor  # of the CPU and the devices

    def shared_memory(self) -> set[tuple[str, str]]:
        named = {f"input {n}": given for n, given in enumerate(self.inputs)}
        named |= {f"output {n}": output for n, output in enumerate(self.outputs)}
        dense = {name: tensor for name, tensor in named.items() if _has_data(tensor) and tensor.numel()}
        if len({id(tensor.untyped_storage()) for tensor in dense.values()}) == len(dense):
            return set()
        return {(a, b) for a, b in combinations(dense, 2) if _overlap(dense[a], dense[b])}


def observe(
    function: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[torch.Tensor] = ()
) -> Observation:
    """Call a function on copies of the inputs, and run backward. The random state is left as it was."""
    with torch.inference_mode(False), torch.enable_grad():
        roots = [
            _copy(given).requires_grad_(given.requires_grad) if torch.is_tensor(given) else given
            for given in inputs
        ]
        # Not leaves, so that the function may change them in place.
        copies = [
            _copy(root, keep_grad=True) if getattr(root, "requires_grad", False) else root for root in roots
        ]
    devices = {given.device for given in (*copies, *parameters) if torch.is_tensor(given)}
    devices |= _device_in_use()
    outputs: list[Any] = []
    with forked(devices):
        map_aggregate(function(*copies), outputs.append)
        state = random_state(devices)
    sources = [tensor for tensor in (*roots, *parameters) if getattr(tensor, "requires_grad", False)]
    return Observation(outputs, copies, _gradients(outputs, sources), state)


def difference(
    expected: Observation, actual: Observation, *, exact: bool = False, memory: bool = True
) -> str | None:
    """The first thing in which two calls differ, or None. `memory` also compares strides and aliasing."""
    if len(expected.outputs) != len(actual.outputs):
        return f"there are {len(actual.outputs)} outputs, not {len(expected.outputs)}"
    for kind, wanted, got in (
        ("output", expected.outputs, actual.outputs),
        ("input", expected.inputs, actual.inputs),
        ("gradient", expected.gradients, actual.gradients),
    ):
        for position, (want, have) in enumerate(zip(wanted, got, strict=True)):
            if (problem := tensor_difference(want, have, exact=exact)) is not None:
                return f"{kind} {position}: {problem}"
    if not torch.equal(expected.random_state, actual.random_state):
        return "the random stream differs"
    return _memory_difference(expected, actual) if memory else None


def tensor_difference(expected: Any, actual: Any, *, exact: bool = False) -> str | None:
    """Close means within `assert_close`'s defaults wherever `expected` is finite."""
    if not (torch.is_tensor(expected) and torch.is_tensor(actual)):
        same = not torch.is_tensor(expected) and not torch.is_tensor(actual) and expected == actual
        return None if same else f"expected {_brief(expected)}, got {_brief(actual)}"
    for trait in ("shape", "dtype", "device", "requires_grad"):
        if getattr(expected, trait) != getattr(actual, trait):
            return f"{trait} is {getattr(actual, trait)}, not {getattr(expected, trait)}"
    expected, actual = expected.detach(), actual.detach()
    if not exact and _has_data(expected) and expected.is_floating_point():
        actual = torch.where(expected.isfinite(), actual, expected)
    tolerance: dict[str, Any] = {"rtol": 0, "atol": 0} if exact else {}
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def float32_precision(backend: Any) -> str:
    # Where the newer setting exists, reading the older one raises once both have been used.
    precision = getattr(backend, "fp32_precision", None)
    return str(precision or ("tf32" if getattr(backend, "allow_tf32", False) else "ieee"))


def _device_in_use() -> set[torch.device]:
    """A function can draw on a GPU that none of its inputs is on."""
    return {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()


def _memory_difference(expected: Observation, actual: Observation) -> str | None:
    for position, (want, have) in enumerate(zip(expected.outputs, actual.outputs, strict=True)):
        if _has_data(want) and want.numel():
            strides = zip(want.shape, want.stride(), have.stride(), strict=True)
            if any(size > 1 and mine != theirs for size, mine, theirs in strides):
                return f"output {position}: strides are {have.stride()}, not {want.stride()}"
    before, after = expected.shared_memory(), actual.shared_memory()
    for first, second in sorted(before ^ after):
        return f"{first} and {second} {'now' if (first, second) in after else 'no longer'} share memory"
    return None


def _gradients(outputs: list[Any], sources: list[torch.Tensor]) -> list[torch.Tensor | None]:
    tracked = [output for output in outputs if torch.is_tensor(output) and output.grad_fn is not None]
    if not tracked or not sources:
        return [None] * len(sources)
    # Unequal weights, or a gradient that went to the wrong place would pass for the right one.
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(output.shape, generator=generator).to(output) for output in tracked]
    return list(torch.autograd.grad(tracked, sources, weights, allow_unused=True))


def _copy(tensor: torch.Tensor, keep_grad: bool = False) -> torch.Tensor:
    source = tensor if keep_grad else tensor.detach()
    if not _has_data(tensor) or 0 in tensor.stride() or tensor.clone().stride() == tensor.stride():
        return source.clone()
    return source.new_empty_strided(tensor.shape, tensor.stride()).copy_(source)


def _has_data(tensor: Any) -> bool:
    return (
        torch.is_tensor(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether a write to one can change the other. Two pieces of one split cannot."""
    if first.untyped_storage() is not second.untyped_storage():
        return False
    if first.element_size() != second.element_size():
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool)
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _brief(given: Any) -> str:
    return "a tensor" if torch.is_tensor(given) else repr(given)
