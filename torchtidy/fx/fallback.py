"""Guards for a rewritten graph that is not Dynamo's: inputs unlike the examples run the original."""

import copy
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from torch import fx

from torchtidy import compat
from torchtidy.fx.integers import integer_attributes
from torchtidy.fx.lift import has_storage
from torchtidy.fx.metadata import leaves
from torchtidy.fx.modes import Mode

_KEY = "torchtidy_fallback"


def sharing(tensors: Iterable[Any]) -> list[int]:
    """For each tensor, the position of the first one on its storage."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor.untyped_storage()), at) for at, tensor in enumerate(tensors)]


class _Fallback:
    def __init__(self, original: fx.GraphModule, examples: Sequence[Any], writes_inputs: bool) -> None:
        self.original = original
        self._writes_inputs = writes_inputs
        self._called = [
            original.get_submodule(str(n.target)) for n in original.graph.find_nodes(op="call_module")
        ]
        self._parameters = list(original.parameters())
        self._sizes = list(integer_attributes(original))
        self._kind, self._tracked = self._describe(leaves(list(examples)))

    def is_needed(self, inputs: list[Any]) -> bool:
        kind, tracked = self._describe(inputs)
        # What was rewritten with gradients in mind also holds without them.
        return kind != self._kind or not tracked <= self._tracked or compat.is_in_forward_ad()

    def _describe(self, inputs: list[Any]) -> tuple[Any, set[int]]:
        mode = Mode.current()
        tensors = [
            (given.shape, given.stride(), given.dtype, given.device) if has_storage(given) else type(given)
            for given in inputs
        ]
        modules = [(module.training, compat.has_hooks(module)) for module in self._called]
        read = (*inputs, *self._parameters)
        tracked = {at for at, given in enumerate(read) if getattr(given, "requires_grad", False)}
        sizes = [attrgetter(name)(self.original).tolist() for name in self._sizes]
        shared = self._writes_inputs and sharing(filter(has_storage, inputs))
        kind = tensors, modules, sizes, mode.autocast, shared
        return kind, {-1, *tracked} if mode.grad else set()


class _Checked(fx.GraphModule):
    """Calls the original graph where the rewritten one may not hold. `forward` makes no such check."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fallback = self.meta[_KEY]
        inputs = leaves([args, kwargs])
        is_traced = any(isinstance(given, fx.Proxy) for given in inputs)
        if not is_traced and fallback.is_needed(inputs):
            return fallback.original(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # GraphModule would keep only the submodules that the rewritten graph still calls.
        copied = memo[id(self)] = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        copied.graph = copied.graph
        return copied

    def __reduce__(self) -> Any:
        """GraphModule pickles its code and traces that again, which would lose the check."""
        return copy.copy, (self.meta[_KEY].original,)


def with_fallback(
    rewritten: fx.GraphModule, original: fx.GraphModule, examples: Sequence[Any], writes_inputs: bool
) -> fx.GraphModule:
    module: fx.GraphModule = compat.module_like(rewritten, rewritten.graph, _Checked)
    module.meta[_KEY] = _Fallback(original, examples, writes_inputs)
    return module
