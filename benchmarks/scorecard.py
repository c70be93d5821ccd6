"""What is found in each workload, beside PyTorch's old pattern matcher where torch still has it.

    python -m benchmarks.scorecard [WORKLOAD]...

A workload counts when its pattern is a finding at a marked line, and is no finding in the fixed variant. The
old matcher counts when any of its patterns matches the slow variant and not the fixed one, at whatever line.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

import torchtidy
from benchmarks.harness import print_table, steady_process
from benchmarks.programs import Workload, workloads

_OLD_MATCHER = "torch.profiler._pattern_matcher"


def findings(step: Callable[[], Any]) -> list[torchtidy.Finding]:
    with torchtidy.profile() as prof:
        for _ in range(12):
            step()
            prof.step()
    return prof.report().findings


def old_matches(step: Callable[[], Any]) -> set[str]:
    module = importlib.import_module(_OLD_MATCHER)
    with torch.profiler.profile(with_stack=True, record_shapes=True) as prof:
        step()
    # Its loop pattern is left out, as its own `report_all_anti_patterns` leaves it out.
    kinds = set(module.Pattern.__subclasses__()) - {module.NamePattern, module.ForLoopIndexingPattern}
    return {kind.__name__ for kind in kinds if kind(prof).matched_events()}


def is_marked(finding: torchtidy.Finding, workload: Workload) -> bool:
    return finding.file == str(workload.path) and finding.line in workload.marked_lines


def main(names: list[str]) -> None:
    has_old = importlib.util.find_spec(_OLD_MATCHER) is not None
    rows = []
    for workload in workloads().values():
        if names and workload.name not in names:
            continue
        slow, fixed = workload.build(False), workload.build(True)
        before = findings(slow)
        others = sorted({finding.pattern for finding in before} - {workload.pattern})
        old_before = old_matches(slow) if has_old else set()
        if workload.pattern is None:
            ours, old = ("noisy" if found else "silent" for found in (before, old_before))
        else:
            hit = any(
                finding.pattern == workload.pattern and is_marked(finding, workload) for finding in before
            )
            stays = any(finding.pattern == workload.pattern for finding in findings(fixed))
            ours = "missed" if not hit else "stays when fixed" if stays else "found"
            old = "found" if has_old and old_before - old_matches(fixed) else "missed"
        rows.append([workload.name, ours, ", ".join(others), old if has_old else "-"])
    print_table(rows, ["workload", "torchtidy", "other findings", "old matcher"])
    clean = sum(workloads()[row[0]].pattern is None for row in rows)
    for tool, column in (("torchtidy", 1), ("old matcher", 3))[: 1 + has_old]:
        results = [row[column] for row in rows]
        print(f"{tool}: found {results.count('found')} of {len(rows) - clean}", end=", ")
        print(f"silent on {results.count('silent')} of {clean} clean programs")


if __name__ == "__main__":
    steady_process()
    main(sys.argv[1:])
