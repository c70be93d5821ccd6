"""Repeated work as the run has it, against a batched edit that goes further than its pass may."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchtidy.analysis.facts import Optimizer, Parameter
from torchtidy.analysis.pattern import Match
from torchtidy.analysis.repeated_work import HandEdit
from torchtidy.analysis.run import Run
from torchtidy.dataflow.graph import Op, Value
from torchtidy.dataflow.regions import outside_inputs
from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import Exercise, exercise_of, module_of
from torchtidy.estimate.trial import CannotReplay, Trial
from torchtidy.estimate.trials.optimizer_setting import replica
from torchtidy.passes.rewrite import rewrite

_PASSES = ("vectorize-loop", "batch-chunk-ops", "batch-linears")


def build(run: Run, match: Match) -> Trial:
    edit: HandEdit = match.details
    graph, padded = run.dataflow(), set(edit.padded)
    recipe = Recipe.of(match.ops, graph, match.assumed, lambda op: _as_recorded(op) if op in padded else None)
    edited = Recipe.of(match.ops, graph, match.assumed, lambda op: {"start": 0, "end": None} if op in padded else None)
    exercise, module = exercise_of(edited), module_of(edited)
    inputs = [value for value in outside_inputs(match.ops) if not value.is_number]
    _stack_inputs(module, exercise, [[inputs.index(value) for value in group] for group in edit.stacked])
    with torch.set_grad_enabled(exercise.grad_enabled), exercise.modes():
        batched = rewrite(module, exercise.inputs, only=_PASSES, allow_random=True)
    if not batched.modified or batched.declined:
        raise CannotReplay(next((entry.detail for entry in batched.declined), "the edit cannot be built"))
    before = [exercise_of(recipe).callable(module_of(recipe))]
    after = [exercise.callable(batched.graph_module)]
    basis = "the matched ops were replayed at the recorded shapes, one by one and batched"
    for optimizer in run.facts.optimizers if run.facts and exercise.has_backward else ():
        ids = {value.object_id or 0 for group in edit.stacked for value in group}
        if optimizer.stock and any(parameter.object_id in ids for parameter in optimizer.parameters):
            before.append(replica(optimizer, ids).step)
            after.append(replica(_with_stacks(optimizer, edit.stacked), ids).step)
            basis += f", with {optimizer.stock} over {len(ids)} tensors and over {len(edit.stacked)}"
    if padded:
        basis += " at full length"
    return Trial(before=_in_turn(before), after=_in_turn(after), device=recipe.device, basis=basis)


def _as_recorded(op: Op) -> dict[str, Any]:
    """A length that was read from a tensor would otherwise be replayed as some other number."""
    return {"start": 0, "end": op.output.shape[op.args["dim"]]}


def _stack_inputs(module: fx.GraphModule, exercise: Exercise, groups: list[list[int]]) -> None:
    """Make each group of inputs the rows of one."""
    graph = module.graph
    nodes = list(graph.find_nodes(op="placeholder"))
    first_call = nodes[-1].next
    tensors = dict(zip(nodes, exercise.inputs, strict=True))
    for leader, *others in groups:
        members = [nodes[position] for position in (leader, *others)]
        stacked = torch.stack([tensors[node].detach() for node in members])
        tensors[nodes[leader]] = stacked.requires_grad_(tensors[nodes[leader]].requires_grad)
        for row, node in enumerate(members):
            for user in [user for user in node.users if not user.meta.get("is_row")]:
                with graph.inserting_before(first_call):
                    piece = graph.call_function(torch.select, (nodes[leader], 0, row))
                piece.meta["is_row"] = True
                user.replace_input_with(node, piece)
        for node in members[1:]:
            graph.erase_node(node)
            del tensors[node]
    exercise.inputs = list(tensors.values())
    module.recompile()


def _with_stacks(optimizer: Optimizer, stacked: Sequence[tuple[Value, ...]]) -> Optimizer:
    counts = {group[0].object_id: len(group) for group in stacked}

    def grown(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
        return tuple(replace(p, shape=(counts[p.object_id], *p.shape)) for p in parameters if p.object_id in counts)

    groups = tuple(replace(group, parameters=grown(group.parameters)) for group in optimizer.groups)
    return replace(optimizer, groups=groups)


def _in_turn(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    return lambda: [call() for call in calls]
