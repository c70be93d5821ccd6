"""`optimize` beside eager, the hand fix and Inductor, on each workload's whole step.

    python -m benchmarks.optimize [--no-inductor] [--cpu-time] [WORKLOAD]...

Each contender has a process and an empty compile cache of its own, so every first call is cold. Their steps
are then timed in turn. Inductor runs on the workloads whose pattern has a pass.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch

import torchtidy
from benchmarks.harness import paired_saving, print_table, steady_process
from benchmarks.programs import Workload, workloads
from torchtidy.fx.registry import passes
from torchtidy.measure.equivalence import tensor_difference
from torchtidy.rules.discovery import patterns

_CHECKED_STEPS = 3
_ROUNDS = 25
_COMPILE_LIMIT_S = 45
_WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda step: step,
    "hand fix": lambda step: step,
    "optimize": torchtidy.optimize,
    "Inductor": torch.compile,
    "both": partial(torchtidy.optimize, backend="inductor"),
}


@dataclass
class Result:
    first_call_s: float = _COMPILE_LIMIT_S
    outputs: list[Any] = field(default_factory=list)
    applied: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # none where the first call ran out of time


def serve(
    workload: Workload, contender: str, clock: Callable[[], float], cache: str, pipe: Connection
) -> None:
    os.setpgrp()  # so that its compilers and loader workers end with it
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = cache
    warnings.simplefilter("ignore", UserWarning)  # torch warns of some of the slow code
    step = workload.build(contender == "hand fix")
    start = clock()
    step = _WRAPPERS[contender](step)
    outputs = [step()]
    result = Result(clock() - start)
    outputs += [step() for _ in range(_CHECKED_STEPS - 1)]
    result.outputs = [output.tolist() for output in outputs]
    if contender == "optimize":
        result.applied = list(dict.fromkeys(entry.name for entry in step.rewrites.applied))
        result.obstacles = [str(each) for each in (*step.rewrites.declined, *step.rewrites.graph_breaks)]
    pipe.send(result)
    while pipe.recv():
        step()  # the other contenders have emptied the processor's caches
        start = clock()
        step()
        pipe.send(clock() - start)


def race(workload: Workload, contenders: list[str], clock: Callable[[], float]) -> dict[str, Result]:
    results, pipes = {}, {}
    context = multiprocessing.get_context("fork")
    with ExitStack() as stack:
        for name in contenders:
            ours, theirs = context.Pipe()
            cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            process = context.Process(target=serve, args=(workload, name, clock, cache, theirs))
            process.start()
            theirs.close()
            with ExitStack() as running:
                running.callback(process.join)
                running.callback(os.killpg, process.pid, signal.SIGKILL)
                if ours.poll(_COMPILE_LIMIT_S if name in ("Inductor", "both") else None):
                    results[name], pipes[name] = ours.recv(), ours
                    stack.push(running.pop_all())
                else:
                    results[name] = Result()
        for _ in range(_ROUNDS):
            for name, pipe in pipes.items():
                pipe.send(True)
                results[name].times.append(pipe.recv())
    return results


def speedup(results: dict[str, Result], name: str) -> float:
    return median(old / new for old, new in zip(results["eager"].times, results[name].times, strict=True))


def recovery(results: dict[str, Result]) -> float:
    eager, fixed, ours = (results[name].times for name in ("eager", "hand fix", "optimize"))
    return paired_saving(eager, ours) / paired_saving(eager, fixed)


def numbers(results: dict[str, Result]) -> str:
    eager, ours = (torch.tensor(results[name].outputs) for name in ("eager", "optimize"))
    return "same" if torch.equal(eager, ours) else "DIFFER" if tensor_difference(eager, ours) else "close"


def has_pass(workload: Workload) -> bool:
    return workload.pattern is not None and patterns()[workload.pattern].fix_pass is not None


def row(workload: Workload, results: dict[str, Result]) -> list[str]:
    def cells(name: str) -> list[str]:
        if name not in results or not results[name].times:
            return ["-", f"over {_COMPILE_LIMIT_S}" if name in results else "-"]
        return [f"{speedup(results, name):.2f}x", f"{results[name].first_call_s:.1f}"]

    return [
        workload.name,
        f"{median(results['eager'].times) * 1e3:.1f}",
        cells("hand fix")[0],
        *cells("optimize"),
        f"{recovery(results):.0%}" if has_pass(workload) else "-",
        numbers(results),
        *cells("Inductor"),
        *cells("both"),
        ", ".join(results["optimize"].applied),
    ]


def print_targets(races: dict[Workload, dict[str, Result]]) -> None:
    if recovered := [recovery(results) for workload, results in races.items() if has_pass(workload)]:
        print(f"Median recovery of the hand fix's saving: {median(recovered):.0%} (target: 80% or more)")
    differing = [workload.name for workload, results in races.items() if numbers(results) == "DIFFER"]
    print(f"Workloads with other numbers: {', '.join(differing) or 'none'} (target: none)")
    lowest, name = min((speedup(results, "optimize"), workload.name) for workload, results in races.items())
    print(f"Lowest speedup: {lowest:.2f}x, {name} (target: 0.93x or more)")
    compiled = [results for results in races.values() if "Inductor" in results]
    if shares := [each["optimize"].first_call_s / each["Inductor"].first_call_s for each in compiled]:
        print(f"Median first call, as a share of Inductor's: {median(shares):.2f} (target: 0.20 or less)")
    missed = {
        w: each["optimize"] for w, each in races.items() if has_pass(w) and not each["optimize"].applied
    }
    print(f"Patterns that optimize does not reach: {', '.join(each.name for each in missed) or 'none'}")
    for result in missed.values():
        print(*(f"  {obstacle}" for obstacle in dict.fromkeys(result.obstacles)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--no-inductor", action="store_true", help="leave out the two slow compiles")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it misses C++ compiles")
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads()):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    # No first call pays for imports. Making an optimizer imports Dynamo in any case.
    torch.compiler.reset()
    passes()
    races = {}
    for workload in workloads().values():
        if workload.name in (options.names or workloads()):
            contenders = list(_WRAPPERS)[: 5 if has_pass(workload) and not options.no_inductor else 3]
            races[workload] = race(
                workload, contenders, time.process_time if options.cpu_time else time.perf_counter
            )
    headers = ["workload", "eager ms", "hand fix", "optimize", "first call s", "recovered", "numbers"]
    headers += ["Inductor", "first call s", "both", "first call s", "passes"]
    print_table([row(workload, results) for workload, results in races.items()], headers)
    print_targets(races)


if __name__ == "__main__":
    steady_process()
    main()
