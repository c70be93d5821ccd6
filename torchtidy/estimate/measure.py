"""Measuring the fix of one match: its pass on the matched ops, or its trial."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from torchtidy.estimate.agreement import Disagreement, agreement
from torchtidy.estimate.listing import listing
from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import apply_pass, harness_of, module_of
from torchtidy.measure.footprint import Footprint, footprint
from torchtidy.measure.paired import Spread, compare, is_faster
from torchtidy.measure.timers import hardware_name, timer_for
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


@dataclass
class Timing:
    """Seconds per step."""

    device: str
    hardware: str
    basis: str
    before_s: float
    after_s: float
    saving: Spread
    before: Footprint | None = None
    after: Footprint | None = None

    @property
    def is_faster(self) -> bool:
        return is_faster(self.saving, self.before_s)


@dataclass
class PassReplay:
    graph_before: str
    graph_after: str | None = None
    timing: Timing | None = None
    note: str | None = None  # why there is no timing
    not_faster: bool = False


def replay_pass(name: str, recipe: Recipe, budget_s: float) -> PassReplay:
    harness, module = harness_of(recipe), module_of(recipe)
    replay = PassReplay(listing(module, harness.inputs))
    rewritten = apply_pass(harness, module, name)
    if not rewritten.modified:
        reasons = dict.fromkeys(entry.detail for entry in rewritten.declined)
        replay.note = (
            f"the pass declined: {'; '.join(list(reasons)[:2]) or 'it has no rewrite for these ops'}"
        )
        replay.not_faster = bool(reasons) and all(entry.not_faster for entry in rewritten.declined)
        return replay
    replay.graph_after = listing(rewritten.graph_module, harness.inputs)
    if recipe.device == "meta":
        replay.note = "the pass rewrote it, but nothing can be timed on the meta device"
        return replay
    try:
        agreement(module, rewritten.graph_module, harness)
    except Disagreement as problem:
        replay.note = f"the rewrite failed its check on stand-in values ({problem})"
        return replay
    what = "forward and backward" if harness.has_backward else "forward"
    with _inference_mode_if(recipe.inference_mode):
        if recipe.inference_mode:
            harness = harness_of(recipe)
        trial = Trial(
            before=harness.callable(module.forward),
            after=harness.callable(rewritten.graph_module.forward),
            device=recipe.device,
            basis=f"the matched ops were replayed at the recorded shapes, {what}, before and after {name}",
        )
        replay.timing = timed(trial, budget_s)
    return replay


def replay_trial(run: Run, match: Match, budget_s: float) -> Timing | None:
    with _inference_mode_if(bool(match.ops) and all(op.inference_mode for op in match.ops)):
        trial = match.trial(run, match) if match.trial else None
        return timed(trial, budget_s) if trial else None


def _inference_mode_if(wanted: bool) -> AbstractContextManager[object]:
    """Small ops are a quarter cheaper in it, on tensors that were made in it."""
    return torch.inference_mode() if wanted else nullcontext()


def timed(trial: Trial, budget_s: float) -> Timing:
    comparison = compare([trial.before, trial.after], timer_for(trial.device), budget_s)
    before_s = comparison.time(0).median * trial.per_step
    saving = comparison.saving().scaled(trial.per_step)
    if trial.observed_s is not None:
        missed_s, before_s = trial.observed_s - before_s, trial.observed_s
        saving = Spread(saving.median + missed_s, saving.low + missed_s, saving.high + missed_s)
    return Timing(
        device=trial.device,
        hardware=hardware_name(trial.device),
        basis=trial.basis,
        before_s=before_s,
        after_s=comparison.time(1).median * trial.per_step,
        saving=saving,
        before=footprint(trial.before),
        after=footprint(trial.after),
    )
