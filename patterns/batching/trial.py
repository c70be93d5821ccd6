"""Repeated work as the run has it, against a batched edit that goes further than its pass may."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import harness_of, module_of
from torchtidy.fx.rewrite import rewrite
from torchtidy.graph.ops import Value
from torchtidy.graph.regions import in_order, outside_inputs
from torchtidy.measure.harness import Harness
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import CannotReplay, Trial
from torchtidy.model.facts import Optimizer, Parameter
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from ..optimizers.replica import replica
from .uneven_linears import UnevenLinears

if TYPE_CHECKING:
    from .repeated_work import HandEdit

_PASSES = ("vectorize-loop", "batch-chunk-ops", "batch-linears")


def build(edit: HandEdit, run: Run, match: Match) -> Trial:
    recipe = Recipe.of(match.ops, run.dataflow(), match.assumed)
    harness = harness_of(recipe)
    before = [_training(harness, module_of(recipe), edit)]
    basis = "the matched ops were replayed at the recorded shapes, one by one and "
    if edit.scattered is not None:
        after = [_scatter(edit.scattered, int(match.count or 1), harness.has_backward)]
        basis += "as one index_add"
    elif edit.widened is not None:
        after = [_wide_linear(edit.widened, harness.has_backward)]
        basis += "as one wide linear"
    else:
        after = [_batched(run, match, edit)]
        basis += "batched at full length" if edit.padded else "batched"
    ids = {value.object_id or 0 for group in edit.stacked for value in group}
    for optimizer in run.facts.optimizers if run.facts and harness.has_backward else ():
        if optimizer.stock and any(parameter.object_id in ids for parameter in optimizer.parameters):
            before.append(replica(optimizer, run.dataflow(), ids).step)
            after.append(replica(_with_stacks(optimizer, edit.stacked), run.dataflow(), ids).step)
            basis += f", with {optimizer.stock} over {len(ids)} tensors and over {len(edit.stacked)}"
    return Trial(before=_in_turn(before), after=_in_turn(after), device=recipe.device, basis=basis)


def _batched(run: Run, match: Match, edit: HandEdit) -> Callable[[], object]:
    recipe, padded = Recipe.of(match.ops, run.dataflow(), match.assumed), set(edit.padded)
    for op, call in zip(in_order(match.ops), recipe.calls, strict=True):
        if op in padded:
            call.name, call.overload = "slice", "Tensor"
            call.args = {"self": call.args["self"], "dim": 0, "start": None, "end": None, "step": 1}
    harness, module = harness_of(recipe), module_of(recipe)
    inputs = [value for value in outside_inputs(match.ops) if not value.is_number]
    _stack_inputs(module, harness, inputs, edit.stacked)
    with torch.set_grad_enabled(harness.grad_enabled), harness.modes():
        batched = rewrite(module, harness.inputs, only=_PASSES, allow_random=True)
    if not batched.modified or batched.declined:
        raise CannotReplay(next((entry.detail for entry in batched.declined), "the edit cannot be built"))
    return _training(harness, batched.graph_module, edit)


def _training(harness: Harness, module: fx.GraphModule, edit: HandEdit) -> Callable[[], object]:
    """Where the edit changes the number of parameters, storing and dropping their gradients counts too."""
    if not edit.stacked or not harness.has_backward:
        return harness.callable(module.forward)
    forward: Callable[[], Any] = harness.callable(module.forward, backward=False)
    wanted = repeat(True) if isinstance(harness.gets_gradient, bool) else harness.gets_gradient

    def call() -> None:
        results = [result for result in compress(forward(), wanted) if result.requires_grad]
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
        for tensor in harness.inputs:
            tensor.grad = None

    return call


def _wide_linear(group: UnevenLinears, has_backward: bool) -> Callable[[], object]:
    source, widths = group.linears[0].args["input"], group.widths
    rows = make_tensor(source).requires_grad_(has_backward and source.requires_grad)
    joined = [torch.cat([make_tensor(value) for value in values]) for values in group.parameters]
    leaves = [tensor.requires_grad_(has_backward) for tensor in joined] + [rows] * rows.requires_grad

    def call() -> object:
        wide = torch.nn.functional.linear(rows, *joined)
        results = [wide] if group.join else wide.split(widths, -1)
        return has_backward and torch.autograd.grad(results, leaves, [torch.ones_like(r) for r in results])

    return call


def _scatter(source: Value, count: int, has_backward: bool) -> Callable[[], object]:
    rows = make_tensor(source).requires_grad_(has_backward)
    ids = torch.arange(len(rows), device=rows.device) * count // len(rows)

    def call() -> object:
        sums = rows.new_zeros(count, *rows.shape[1:]).index_add_(0, ids, rows)
        means = sums.movedim(0, -1) / ids.bincount(minlength=count)
        return torch.autograd.grad(means, rows, torch.ones_like(means)) if has_backward else means

    return call


def _stack_inputs(
    module: fx.GraphModule, harness: Harness, inputs: list[Value], groups: list[tuple[Value, ...]]
) -> None:
    """Make each group of inputs the rows of one."""
    graph = module.graph
    nodes = list(graph.find_nodes(op="placeholder"))
    first_call = nodes[-1].next
    tensors = dict(zip(nodes, harness.inputs, strict=True))
    node_of = dict(zip(inputs, nodes, strict=True))
    for group in groups:
        members = [node_of[value] for value in group]
        stacked = torch.stack([tensors[node].detach() for node in members])
        tensors[members[0]] = stacked.requires_grad_(tensors[members[0]].requires_grad)
        for row, node in enumerate(members):
            for user in [user for user in node.users if not user.meta.get("is_row")]:
                with graph.inserting_before(first_call):
                    piece = graph.call_function(torch.select, (members[0], 0, row))
                piece.meta["is_row"] = True
                user.replace_input_with(node, piece)
        for node in members[1:]:
            graph.erase_node(node)
            del tensors[node]
    harness.inputs = list(tensors.values())
    module.recompile()


def _with_stacks(optimizer: Optimizer, stacked: Sequence[tuple[Value, ...]]) -> Optimizer:
    counts = {group[0].object_id: len(group) for group in stacked}

    def grown(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
        return tuple(
            replace(p, shape=(counts[p.object_id], *p.shape)) for p in parameters if p.object_id in counts
        )

    groups = tuple(replace(group, parameters=grown(group.parameters)) for group in optimizer.groups)
    return replace(optimizer, groups=groups)


def _in_turn(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    return lambda: [call() for call in calls]
