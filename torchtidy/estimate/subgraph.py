"""A recipe made runnable: an FX graph, inputs for it, and a call that does forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torchtidy.estimate.recipe import Edit, Recipe
from torchtidy.estimate.subscripts import restore_subscripts
from torchtidy.fx.lower import Writer
from torchtidy.fx.rewrite import Rewrite, rewrite
from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.measure.harness import Harness
from torchtidy.measure.trial import CannotReplay

# A recorded one would reach outside our own tensors.
_NOT_ARITHMETIC = frozenset({"from_file", "save", "_print", "set_"})


def harness_of(recipe: Recipe, device: str | None = None, dtypes: Mapping[str, str] | None = None) -> Harness:
    """With `device`, what ran on the recipe's own device runs there."""
    inputs = []
    for spec in recipe.inputs:
        moved = device if spec.device == recipe.device else None
        tensor = spec.make(dtype=(dtypes or {}).get(spec.dtype), device=moved)
        inputs.append(tensor.requires_grad_(spec.requires_grad and tensor.is_floating_point()))
    return Harness(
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
    writer = Writer()
    inputs, results = [_unknown() for _ in recipe.inputs], list[Value]()
    for position, value in enumerate(inputs):
        writer.bind(value, writer.graph.placeholder(f"x{position}"))
    renamed = {**(dtypes or {}), recipe.device: device or recipe.device}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, dict):
            return (results if argument["at"] < 0 else inputs)[argument["at"]]
        if isinstance(argument, list):
            return [resolve(item) for item in argument]
        return renamed.get(argument, argument) if isinstance(argument, str) else argument

    grad_enabled = any(call.grad_enabled for call in recipe.calls)
    for call in recipe.calls:
        if call.name in _NOT_ARITHMETIC:
            raise CannotReplay(f"{call.name} is not arithmetic")
        if call.grad_enabled != grad_enabled:
            grad_enabled = call.grad_enabled
            writer.graph.call_function(torch.set_grad_enabled, (grad_enabled,))
        args = {name: resolve(argument) for name, argument in call.args.items()}
        op = Op(call.name, args, tuple(_unknown() for _ in range(call.results)), call.overload)
        writer.write(op, writer.node_for)
        results += op.outputs
    output = writer.graph.output(tuple(writer.node_for(results[output.at]) for output in recipe.outputs))
    output.meta["internal_outputs"] = {at for at, output in enumerate(recipe.outputs) if output.internal}
    restore_subscripts(writer.graph)
    return fx.GraphModule(torch.nn.Module(), writer.graph)


def _unknown() -> Value:
    """A recipe keeps no sizes of results, and the writer needs none."""
    return Value((), (), "", "", storage=0)


def apply_pass(harness: Harness, module: fx.GraphModule, pass_name: str) -> Rewrite:
    with torch.set_grad_enabled(harness.grad_enabled), harness.modes():
        return rewrite(module, harness.inputs, only=[pass_name])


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
        return harness_of(recipe, dtypes=dtypes).callable(module_of(recipe, dtypes=dtypes).forward)
