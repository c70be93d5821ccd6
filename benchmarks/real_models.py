"""Models that we did not write: each finding's advice applied and measured, and `optimize` beside eager.

    python -m benchmarks.real_models [--update] [MODEL]...

The findings are compared with `real_models.json`, which `--update` rewrites. Minor findings are tried too,
down to 1% of a step. Where the advice is to edit a library, its pass stands in for the edit.
"""

import copy
import json
import re
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import torchtidy
from benchmarks.harness import interleaved, paired_saving, print_table, steady_process
from benchmarks.hf_models import MODELS, Setup
from torchtidy.passes.registry import passes

SNAPSHOTS = Path(__file__).with_suffix(".json")
_SMALLEST_SHARE = 0.01
_COMPARED_STEPS = 4


def profiled(setup: Setup, **options: Any) -> torchtidy.Report:
    step = setup.build()
    with torchtidy.profile() as prof:
        for _ in range(12):
            step()
            prof.step()
    return prof.report(**options)


def identity(finding: torchtidy.Finding) -> str:
    """What stays the same across versions of transformers: no line, and only the end of the module's path."""
    module = (finding.module or "").rpartition("*.")[2]
    return f"{finding.pattern} in {module}" if module else finding.pattern


def follow(finding: torchtidy.Finding, setup: Setup) -> Setup:
    """The setup with the edit that the finding's text advises."""
    edited = copy.deepcopy(setup)
    if option := re.search(r"(fused|foreach)=True", finding.fix):
        edited.optimizer[option[1]] = True
    elif attention := re.search(r'attn_implementation="(\w+)"', finding.fix):
        edited.config["attn_implementation"] = attention[1]
    elif activation := re.search(r'the activation "(\w+)"', finding.fix):
        edited.config["activation_function" if setup.name == "gpt2" else "hidden_act"] = activation[1]
    elif finding.fix_pass:
        edited.changes.append(partial(torchtidy.optimize, disable=set(passes()) - {finding.fix_pass}))
    else:
        raise SystemExit(f"{setup.name}: teach follow() the advice of {finding.pattern}:\n{finding.fix}")
    return edited


def largest_loss_difference(first: Any, second: Any) -> float:
    differences = []
    for seed in range(_COMPARED_STEPS):
        losses = []
        for step in (first, second):
            torch.manual_seed(seed)
            losses.append(step().item())
        differences.append(abs(losses[0] - losses[1]))
    return max(differences)


def main(arguments: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    snapshots = json.loads(SNAPSHOTS.read_text())
    advice, whole, changed = [], [], []
    for name in [name for name in arguments if name != "--update"] or MODELS:
        setup = together = Setup(name)
        report = profiled(setup)
        smallest_s = _SMALLEST_SHARE * report.step_time_s
        findings = [found for found in report.findings + report.minor if found.saving_s >= smallest_s]
        for finding in findings:
            together = follow(finding, together)
        eager, optimized = setup.build(), Setup(name, changes=[torchtidy.optimize]).build()
        difference = largest_loss_difference(eager, optimized)
        edits = [follow(finding, setup).build() for finding in findings]
        before, rewritten, fixed, *singly = interleaved([eager, optimized, together.build(), *edits])
        step_s = median(before)
        for finding, after in zip(findings, singly, strict=True):
            times = [f"{seconds * 1e3:.1f}" for seconds in (finding.saving_s, paired_saving(before, after))]
            advice.append([name, identity(finding), f"{finding.count:g}", finding.estimate, *times])
        speedups = [
            f"{step_s / (step_s - paired_saving(before, after)):.2f}x" for after in (fixed, rewritten)
        ]
        whole.append([name, f"{step_s * 1e3:.0f}", *speedups, f"{difference:.0e}"])
        if (found := sorted(set(map(identity, findings)))) != snapshots.get(name):
            changed.append(f"{name} has {found}, and its snapshot {snapshots.get(name)}")
            snapshots[name] = found

    print_table(advice, ["model", "finding", "count", "estimate", "predicted ms", "real ms"])
    print_table(whole, ["model", "step ms", "all advice", "optimize", "its largest loss difference"])
    print(f"Advice that helps: {sum(float(row[-1]) > 0 for row in advice)} of {len(advice)} (target: all)")
    print(f"Slowest under optimize: {min(row[3] for row in whole)} (target: at least 0.93x)")
    print("\n".join(changed) or "The findings are those of the snapshots.")
    if "--update" in arguments:
        SNAPSHOTS.write_text(json.dumps(snapshots, indent=2) + "\n")


if __name__ == "__main__":
    steady_process()
    main(sys.argv[1:])
