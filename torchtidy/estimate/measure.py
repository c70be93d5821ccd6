"""Measuring the fix of one match: its pass on the matched ops, or its trial."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import fx

from torchtidy.estimate.agreement import Disagreement, agreement
from torchtidy.estimate.listing import listing
from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import apply_pass, harness_of, module_of
from torchtidy.measure.footprint import Footprint, footprint
from torchtidy.measure.paired import Spread, compare, is_faster
from torchtidy.measure.rehearsal import InvalidStandIns, rehearse, rehearsing, with_valid_stand_ins
from torchtidy.measure.timers import hardware_name, timer_for
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


@dataclass
class FixTiming:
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
    timing: FixTiming | None = None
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
    del harness
    try:
        replay.timing = with_valid_stand_ins(
            lambda: _checked_and_timed(name, recipe, module, rewritten.graph_module, budget_s)
        )
    except Disagreement as problem:
        replay.note = f"the rewrite failed its check on stand-in values ({problem})"
    except InvalidStandIns as problem:
        replay.note = f"the pass rewrote it, but {problem}"
    return replay


def _checked_and_timed(
    name: str, recipe: Recipe, before: fx.GraphModule, after: fx.GraphModule, budget_s: float
) -> FixTiming:
    agreement(before, after, harness_of(recipe))
    with _inference_mode_if(recipe.inference_mode):
        harness = harness_of(recipe)
        what = "forward and backward" if harness.has_backward else "forward"
        trial = Trial(
            before=harness.callable(before.forward),
            after=harness.callable(after.forward),
            device=recipe.device,
            basis=f"the matched ops were replayed at the recorded shapes, {what}, before and after {name}",
        )
        return timed(trial, budget_s)


def replay_trial(run: Run, match: Match, budget_s: float) -> FixTiming | None:
    def attempt() -> FixTiming | None:
        with rehearsing("cpu"):  # building it may run ops too, on whatever device is in use
            trial = match.trial(run, match) if match.trial else None
        return timed(trial, budget_s) if trial else None

    with _inference_mode_if(bool(match.ops) and all(op.inference_mode for op in match.ops)):
        return with_valid_stand_ins(attempt)


def _inference_mode_if(wanted: bool) -> AbstractContextManager[object]:
    """Small ops are a quarter cheaper in it, on tensors that were made in it."""
    return torch.inference_mode() if wanted else nullcontext()


def timed(trial: Trial, budget_s: float) -> FixTiming:
    before, after = map(rehearse([trial.before, trial.after], trial.device), (trial.before, trial.after))
    comparison = compare([before, after], timer_for(trial.device), budget_s)
    before_s = comparison.time(0).median * trial.per_step
    saving = comparison.saving().scaled(trial.per_step)
    if trial.observed_s is not None:
        missed_s, before_s = trial.observed_s - before_s, trial.observed_s
        saving = Spread(saving.median + missed_s, saving.low + missed_s, saving.high + missed_s)
    return FixTiming(
        device=trial.device,
        hardware=hardware_name(trial.device),
        basis=trial.basis,
        before_s=before_s,
        after_s=comparison.time(1).median * trial.per_step,
        saving=saving,
        before=footprint(before),
        after=footprint(after),
    )
