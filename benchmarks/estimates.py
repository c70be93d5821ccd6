"""Predicted beside real savings, for each workload that has a fix.

    python -m benchmarks.estimates [WORKLOAD]...

The prediction is the `saving_s` of the findings of the workload's pattern. The real saving is the median
difference between the slow and the fixed step, interleaved in the same process.
"""

import sys
import time
from statistics import median

import torchtidy
from benchmarks.harness import interleaved, paired_saving, print_table, steady_process
from benchmarks.programs import workloads


def main(names: list[str]) -> None:
    rows, ratios, measured = [], [], 0
    for workload in workloads().values():
        if workload.pattern is None or (names and workload.name not in names):
            continue
        slow, fixed = workload.build(False), workload.build(True)
        with torchtidy.profile() as prof:
            for _ in range(12):
                slow()
                prof.step()
        start = time.perf_counter()
        report = prof.report()
        report_s = time.perf_counter() - start
        found = [finding for finding in report.findings + report.minor if finding.pattern == workload.pattern]
        predicted = sum(finding.saving_s for finding in found)
        before, after = interleaved([slow, fixed])
        real = paired_saving(before, after)
        kind = found[0].estimate if found else "not found"
        ratios.append(predicted / real)
        measured += kind == "measured"
        milliseconds = [f"{seconds * 1e3:.1f}" for seconds in (median(before), predicted, real)]
        rows.append([workload.name, *milliseconds, f"{ratios[-1]:.2f}", kind, f"{report_s:.1f}"])
    print_table(rows, ["workload", "step ms", "predicted ms", "real ms", "ratio", "estimate", "report s"])
    print(f"Median error: {median(abs(ratio - 1) for ratio in ratios):.0%} (target: at most 20%)")
    print(f"Within 1.5x: {sum(1 / 1.5 <= ratio <= 1.5 for ratio in ratios)} of {len(rows)} (target: 80%)")
    print(f"Measured: {measured} of {len(rows)} (target: 75%)")


if __name__ == "__main__":
    steady_process()
    main(sys.argv[1:])
