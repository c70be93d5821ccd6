"""Models that we did not write: each finding's advice applied and measured, and `optimize` beside eager.

    python -m benchmarks.real_models [--update] [MODEL]...

The findings are compared with `real_models.json`, which `--update` rewrites. Minor findings are tried too,
where they were measured. Where the advice is to edit a library, `optimize` with that pass alone stands in for
the edit, and the real saving then includes the pass's other rewrites and the Python that tracing skips.
"""

import argparse
import copy
import json
import re
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import torchtidy
from benchmarks.harness import interleaved, paired_saving, print_table, steady_process
from benchmarks.hf_models import MODELS, Setup
from torchtidy.fx.registry import passes
from torchtidy.rules.discovery import patterns
from torchtidy.rules.general import GeneralRule

SNAPSHOTS = Path(__file__).with_suffix(".json")
# Each release of transformers has other small masks that it builds again.
_TRIFLES = ("rebuilt-constant", "repeated-computation")
_NEGLIGIBLE_S = 5e-4  # less than this is lost in the noise of a step
_COMPARED_STEPS, _ROUNDS = 3, 21


def profiled(setup: Setup) -> Any:
    step = setup.build()
    with torchtidy.profile() as prof:
        for _ in range(12):
            step()
            prof.step()
    return prof


def snapshot_of(prof: Any) -> list[torchtidy.Finding]:
    """All that is found and could save time, however little, so that a busy machine finds the same."""
    report = prof.report(benchmark=False)
    failures = [warning for warning in report.warnings if "failed" in warning]
    if failures:
        raise RuntimeError(failures[0])
    found = (
        each for each in report.findings + report.minor if each.saving_s and each.pattern not in _TRIFLES
    )
    return [
        each for each in found if not issubclass(patterns()[each.pattern], GeneralRule)
    ]  # they go by times


def identity(finding: torchtidy.Finding) -> str:
    """What stays the same across versions of transformers: no line, and only the end of the module's path."""
    module = re.split(r"(?:\*|\b\d+)\.", finding.module or "")[-1]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--update", action="store_true", help="rewrite the snapshots")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    snapshots = json.loads(SNAPSHOTS.read_text())
    advice, whole, changed = [], [], []
    for name in options.names or MODELS:
        setup = together = Setup(name)
        prof = profiled(setup)
        report = prof.report()
        minor = [each for each in report.minor if each.estimate == "measured"]
        findings = report.findings + [each for each in minor if each.saving_s > _NEGLIGIBLE_S]
        for finding in findings:
            together = follow(finding, together)
        eager, optimized = setup.build(), Setup(name, changes=[torchtidy.optimize]).build()
        difference = largest_loss_difference(eager, optimized)
        edits = [follow(finding, setup).build() for finding in findings]
        before, rewritten, fixed, *singly = interleaved(
            [eager, optimized, together.build(), *edits], _ROUNDS, 1
        )
        step_s = median(before)
        for finding, after in zip(findings, singly, strict=True):
            times = [f"{seconds * 1e3:.1f}" for seconds in (finding.saving_s, paired_saving(before, after))]
            advice.append([name, identity(finding), f"{finding.count:g}", finding.estimate, *times])
        speedups = [
            f"{step_s / (step_s - paired_saving(before, after)):.2f}x" for after in (fixed, rewritten)
        ]
        whole.append([name, f"{step_s * 1e3:.0f}", *speedups, f"{difference:.0e}"])
        if (found := sorted(set(map(identity, snapshot_of(prof))))) != snapshots.get(name):
            changed.append(f"{name} has {found}, and its snapshot {snapshots.get(name)}")
            snapshots[name] = found

    print_table(advice, ["model", "finding", "count", "estimate", "predicted ms", "real ms"])
    print_table(whole, ["model", "step ms", "all advice", "optimize", "its largest loss difference"])
    print(f"Advice that helps: {sum(float(row[-1]) > 0 for row in advice)} of {len(advice)} (target: all)")
    print(f"Slowest under optimize: {min(row[3] for row in whole)} (target: at least 0.93x)")
    print("\n".join(changed) or "The findings are those of the snapshots.")
    if options.update:
        SNAPSHOTS.write_text(json.dumps(snapshots, indent=2) + "\n")


if __name__ == "__main__":
    steady_process()
    main()
