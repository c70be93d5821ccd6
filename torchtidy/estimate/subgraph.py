"""A recipe made runnable: an FX graph, inputs for it, and a call that does forward and backward."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch import fx

from torchtidy.estimate.recipe import Call, Edit, Recipe
from torchtidy.estimate.subscripts import restore_subscripts
from torchtidy.fx.calls import call_for
from torchtidy.fx.rewrite import Rewrite, rewrite
from torchtidy.graph.ops import Graph, Op, UnknownNumber
from torchtidy.measure.trial import CannotReplay

_RETURNS_A_LIST = re.compile(r"split|chunk|unbind|^_foreach_.*[^_]$|^meshgrid$|^broadcast_tensors$")
# A recipe can come from someone else's report, and these ops reach outside their arguments.
_NOT_ARITHMETIC = frozenset({"from_file", "save", "_print", "set_"})


@dataclass
class Exercise:
    """How a graph module is called: the same inputs, modes and gradients for it and for its rewrites."""

    inputs: list[Any]
    device: str
    gets_gradient: Sequence[bool] | bool  # by output
    written: Collection[int] = ()
    grad_enabled: bool = True
    autocast: str | None = None
    _seeds: dict[int, torch.Tensor] = field(default_factory=dict)

    def modes(self) -> AbstractContextManager[Any]:
        if self.autocast is None or self.device == "meta":
            return nullcontext()
        return torch.autocast(torch.device(self.device).type, getattr(torch, self.autocast))

    def rewrite(self, module: fx.GraphModule, pass_name: str) -> Rewrite:
        with torch.set_grad_enabled(self.grad_enabled), self.modes():
            return rewrite(module, self.inputs, only=[pass_name])

    @property
    def has_backward(self) -> bool:
        wanted = self.gets_gradient if isinstance(self.gets_gradient, bool) else any(self.gets_gradient)
        return self.grad_enabled and bool(self._leaves) and (wanted or bool(self.written))

    @property
    def _leaves(self) -> list[torch.Tensor]:
        return [given for given in self.inputs if isinstance(given, torch.Tensor) and given.requires_grad]

    def callable(self, forward: Callable[..., Any], *, backward: bool = True) -> Callable[[], object]:
        leaves = self._leaves
        backward = backward and self.has_backward
        # A write would tie an input into this call's autograd graph, so each call writes to a copy.
        copied = self.written if self.grad_enabled and leaves else ()

        def call() -> object:
            with torch.set_grad_enabled(self.grad_enabled), self.modes():
                inputs = list(self.inputs)
                for position in copied:
                    inputs[position] = inputs[position].clone()
                outputs = forward(*inputs)
            if not backward:
                return outputs
            roots, seeds = self._roots([*outputs, *(inputs[position] for position in copied)])
            return torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else outputs

        return call

    def _roots(self, outputs: list[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        wanted = () if isinstance(self.gets_gradient, bool) else self.gets_gradient
        roots, seeds = [], []
        for position, output in enumerate(outputs):
            if getattr(output, "requires_grad", False) and (position >= len(wanted) or wanted[position]):
                if position not in self._seeds:
                    self._seeds[position] = torch.randn(output.shape, device=output.device).to(output.dtype)
                roots.append(output)
                seeds.append(self._seeds[position])
        return roots, seeds


def exercise_of(
    recipe: Recipe, device: str | None = None, dtypes: Mapping[str, str] | None = None
) -> Exercise:
    """With `device`, what ran on the recipe's own device runs there."""
    inputs = []
    for spec in recipe.inputs:
        moved = device if spec.device == recipe.device else None
        tensor = spec.make(dtype=(dtypes or {}).get(spec.dtype), device=moved)
        inputs.append(tensor.requires_grad_(spec.requires_grad and tensor.is_floating_point()))
    return Exercise(
        inputs,
        device or recipe.device,
        gets_gradient=[output.gets_gradient for output in recipe.outputs],
        written=recipe.written,
        grad_enabled=any(call.grad_enabled for call in recipe.calls),
        autocast=recipe.autocast,
    )


def module_of(
    recipe: Recipe, device: str | None = None, dtypes: Mapping[str, str] | None = None
) -> fx.GraphModule:
    graph = fx.Graph()
    inputs = [graph.placeholder(f"x{position}") for position in range(len(recipe.inputs))]
    results: list[fx.Node] = []
    renamed = {**(dtypes or {}), recipe.device: device or recipe.device}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, dict):
            return (results if argument["at"] < 0 else inputs)[argument["at"]]
        if isinstance(argument, list):
            return [resolve(item) for item in argument]
        return renamed.get(argument, argument) if isinstance(argument, str) else argument

    grad_enabled = any(call.grad_enabled for call in recipe.calls)
    for call in recipe.calls:
        if call.grad_enabled != grad_enabled:
            grad_enabled = call.grad_enabled
            graph.call_function(torch.set_grad_enabled, (grad_enabled,))
        results += _emit(graph, call, {name: resolve(argument) for name, argument in call.args.items()})
    output = graph.output(tuple(results[output.at] for output in recipe.outputs))
    output.meta["internal_outputs"] = {at for at, output in enumerate(recipe.outputs) if output.internal}
    for node in reversed(graph.nodes):
        if node.target is getitem and not node.users:
            graph.erase_node(node)
    restore_subscripts(graph)
    return fx.GraphModule(torch.nn.Module(), graph)


def _emit(graph: fx.Graph, call: Call, args: dict[str, Any]) -> list[fx.Node]:
    if call.name in _NOT_ARITHMETIC:
        raise CannotReplay(f"{call.name} is not arithmetic")
    target, positional, keywords = call_for(call.name, call.overload, args)
    node = graph.create_node("call_function", target, positional, keywords, name=call.name.strip("_"))
    if call.results > 1 or _RETURNS_A_LIST.search(call.name):
        return [graph.call_function(getitem, (node, position)) for position in range(call.results)]
    return [node] * call.results


@dataclass
class Subgraph:
    """Recorded ops, for a trial to run as they were and with its edit."""

    ops: Iterable[Op]
    graph: Graph
    assumed: Mapping[UnknownNumber, float] = field(default_factory=dict)

    def callable(
        self, edit: Edit | None = None, *, dtypes: Mapping[str, str] | None = None, gradients: bool = True
    ) -> Callable[[], object]:
        """Forward, and backward where the step had one.

        `edit(op)` gives arguments to change, `dtypes` swaps one dtype for another throughout, and
        `gradients=False` runs it under `no_grad`.
        """
        recipe = Recipe.of(self.ops, self.graph, self.assumed, edit)
        if not gradients:
            for call in recipe.calls:
                call.grad_enabled = False
        return exercise_of(recipe, dtypes=dtypes).callable(module_of(recipe, dtypes=dtypes).forward)
