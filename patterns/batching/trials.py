"""Trials for the edits that go further than the passes: masks, scatters and weights that stay stacked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, repeat
from typing import Any

import torch

from torchtidy.estimate.drafts import sides_of
from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import harness_of, module_of
from torchtidy.fx.rewrite import rewrite
from torchtidy.graph.families import JOINS
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import in_order
from torchtidy.measure.harness import Harness
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import CannotReplay, Trial
from torchtidy.model.facts import Optimizer, Parameter
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from ..optimizers.replica import replica

_PASSES = ("vectorize-loop", "batch-chunk-ops", "batch-linears")
_BASIS = "the matched ops were replayed at the recorded shapes, one by one and"


def ragged_trial(cuts: list[Op], pooled: Value | None, run: Run, match: Match) -> Trial:
    """Against one `index_add` over the `pooled` tensor, or else the same work at full length, batched."""
    recipe = Recipe.of(match.ops, run.dataflow(), match.assumed)
    harness = harness_of(recipe)
    before = harness.callable(module_of(recipe).forward)
    if pooled is not None:
        after = _scatter(pooled, int(match.count or 1), harness.has_backward)
        return Trial(before=before, after=after, device=recipe.device, basis=f"{_BASIS} as one index_add")
    padded = set(cuts)
    for op, call in zip(in_order(match.ops), recipe.calls, strict=True):
        if op in padded:
            call.name, call.overload = "slice", "Tensor"
            call.args = {"self": call.args["self"], "dim": 0, "start": None, "end": None, "step": 1}
    with torch.set_grad_enabled(harness.grad_enabled), harness.modes():
        batched = rewrite(module_of(recipe), harness.inputs, only=_PASSES, allow_random=True)
    if not batched.modified or batched.declined:
        raise CannotReplay(next((entry.detail for entry in batched.declined), "the edit cannot be built"))
    after = harness.callable(batched.graph_module.forward)
    return Trial(before=before, after=after, device=recipe.device, basis=f"{_BASIS} batched at full length")


def stored_weights_trial(run: Run, match: Match) -> Trial | None:
    """Against the printed edit with each stack of weights kept as one parameter, optimizer included."""
    if match.draft is None:
        return None
    graph, joins = run.dataflow(), (op for op in match.draft.ops if op.name in JOINS)
    stored = [op for op in joins if all(value.is_parameter for value in op.inputs)]
    sides = sides_of(match.draft, match, graph, stored)
    before, after = ([_training(*side)] for side in sides)
    harness, basis = sides[0][0], f"{_BASIS} batched"
    ids = {value.object_id or 0 for op in stored for value in op.inputs}
    for optimizer in run.facts.optimizers if run.facts and harness.has_backward else ():
        if optimizer.stock and any(parameter.object_id in ids for parameter in optimizer.parameters):
            before.append(replica(optimizer, graph, ids).step)
            after.append(replica(_with_stacks(optimizer, stored), graph, ids).step)
            basis += f", with {optimizer.stock} over {len(ids)} tensors and over {len(stored)}"
    return Trial(before=_in_turn(before), after=_in_turn(after), device=harness.device, basis=basis)


def _training(harness: Harness, function: Callable[..., Any]) -> Callable[[], object]:
    """The edit changes the number of parameters, so storing and dropping their gradients counts too."""
    forward: Callable[[], Any] = harness.callable(function, backward=False)
    wanted = repeat(True) if isinstance(harness.gets_gradient, bool) else harness.gets_gradient

    def call() -> None:
        results = [result for result in compress(forward(), wanted) if result.requires_grad]
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
        for tensor in harness.inputs:
            tensor.grad = None

    return call if harness.has_backward else forward


def _scatter(source: Value, count: int, has_backward: bool) -> Callable[[], object]:
    rows = make_tensor(source).requires_grad_(has_backward)
    ids = torch.arange(len(rows), device=rows.device) * count // len(rows)

    def call() -> object:
        sums = rows.new_zeros(count, *rows.shape[1:]).index_add_(0, ids, rows)
        means = sums.movedim(0, -1) / ids.bincount(minlength=count)
        return torch.autograd.grad(means, rows, torch.ones_like(means)) if has_backward else means

    return call


def _with_stacks(optimizer: Optimizer, stored: Sequence[Op]) -> Optimizer:
    shapes = {op.inputs[0].object_id: op.output.shape for op in stored}

    def grown(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
        return tuple(replace(p, shape=shapes[p.object_id]) for p in parameters if p.object_id in shapes)

    groups = tuple(replace(group, parameters=grown(group.parameters)) for group in optimizer.groups)
    return replace(optimizer, groups=groups)


def _in_turn(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    return lambda: [call() for call in calls]
