"""The reported peak of memory beside the allocator's own, on the workloads and the public reports.

    python -m benchmarks.memory [NAME ...] [--libraries]

The reference is a second process under torch's profiler from before the model is built, in which the CPU's
allocator counts every block. Its peak is taken over the same step that torchtidy records.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchtidy
from benchmarks.cases import cases, in_own_process
from benchmarks.harness import print_table, steady_process
from benchmarks.programs import workloads
from torchtidy.units import size

Build = Callable[[bool], Callable[[], Any]]

TARGET = 0.10
_RECORDED_STEP = 8
_RULES = ["retained-graph", "lingering-tensor"]


def allocators_peak(build: Build) -> int:
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        step = build(False)
        for _ in range(_RECORDED_STEP):
            step()
        with torch.profiler.record_function("measured"):
            step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    start = next(event["ts"] for event in events if event["name"] == "measured")
    changes = (event["args"] for event in events if event["name"] == "[memory]" and event["ts"] >= start)
    return int(max(each["Total Allocated"] - min(each["Bytes"], 0) for each in changes))


def reported(build: Build) -> tuple[int, int | None, list[str]]:
    step = build(False)
    with torchtidy.profile(select=_RULES) as prof:
        for _ in range(12):
            step()
            prof.step()
    report = prof.report(benchmark=False)
    memory = report.to_dict()["memory"]
    return memory["peak_bytes"], memory["growth_bytes"], [finding.pattern for finding in report.findings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--libraries", action="store_true", help="add the library releases")
    args = parser.parse_args()
    steady_process()
    torch.optim.SGD([torch.zeros(1)]).step()  # so that no fork has to import what an optimizer needs
    folders = ["reports", *["libraries"] * args.libraries]
    builds: dict[str, Build] = {each.name: each.build for each in (*workloads().values(), *cases(*folders))}
    rows, errors = [], []
    for name in args.names or builds:
        try:
            truth = in_own_process(allocators_peak, builds[name])
            peak, growth, found = in_own_process(reported, builds[name])
        except RuntimeError as error:
            rows.append([name, "", "", "", "", f"failed: {str(error).splitlines()[-1][:60]}"])
            errors.append(1.0)
            continue
        errors.append(abs(peak / truth - 1))
        rows.append(
            [name, size(truth), size(peak), f"{peak / truth - 1:+.1%}", size(growth or 0), *found[:1]]
        )
    print_table(rows, ["program", "allocator", "reported", "error", "growth", "finding"])
    within = sum(error <= TARGET for error in errors)
    print(f"{within} of {len(errors)} are within {TARGET:.0%}, the target. The worst is {max(errors):.1%}.")


if __name__ == "__main__":
    main()
