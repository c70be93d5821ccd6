"""What `profile()` costs a run, and whether it changes one.

    python -m benchmarks.overhead [--no-million] [WORKLOAD ...]

With names, only those workloads are checked.
"""

import argparse
import gc
import random
import resource
import time
import tracemalloc
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch

import torchtidy
from benchmarks.harness import print_table, steady_process
from benchmarks.programs import workloads
from torchtidy.capture.heap import instances_of
from torchtidy.capture.schedule import SCHEDULE
from torchtidy.model.run import Run

Step = Callable[[], Any]
STEPS = len(SCHEDULE) + 1
_ROUNDS = 10
_MARKERS = ("prof.step()", "optimizer", "loader", "module")


def differences(
    build: Callable[[], Step], *, steps: int = STEPS, explicit: bool = True, budget_s: float = 0.0
) -> tuple[list[str], Run]:
    """What differs between a plain run and one that is profiled, reported on and then goes on for a step."""
    step, parameters = _built(build)
    expected = _state([_bits(step()) for _ in range(steps + 1)], parameters)

    step, parameters = _built(build)
    results = []
    with torchtidy.profile() as prof:
        for _ in range(steps):
            results.append(step())
            if explicit:
                prof.step()
    prof.report(benchmark=budget_s > 0, budget_s=budget_s)
    actual = _state([*map(_bits, results), _bits(step())], parameters)
    return [part for part in expected if expected[part] != actual[part]], prof.run()


def _built(build: Callable[[], Step]) -> tuple[Step, list[torch.Tensor]]:
    older = instances_of(torch.nn.Parameter)
    known = set(map(id, older))
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    step = build()
    return step, [parameter for parameter in instances_of(torch.nn.Parameter) if id(parameter) not in known]


def _state(results: list[Any], parameters: list[torch.Tensor]) -> dict[str, Any]:
    generators = [
        torch.get_rng_state(),
        *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []),
    ]
    return {
        "results": results,
        "parameters": sorted(map(_bits, parameters)),
        "gradients": sorted(_bits(each.grad) for each in parameters if each.grad is not None),
        "random state": (_bits(generators), random.getstate(), np.random.random()),
    }


def _bits(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return result.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return [*map(_bits, result)] if isinstance(result, (list, tuple)) else repr(result)


def workload_row(name: str) -> list[str]:
    different, run = differences(lambda: workloads()[name].build(False), budget_s=1.0)
    step = workloads()[name].build(False)
    times = []
    with torchtidy.profile() as prof:
        for _ in range(STEPS):
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
            prof.step()
    plain = median(times[position] for position, action in enumerate(SCHEDULE) if action.name == "TIME")
    return [
        name,
        f"differs: {', '.join(different)}" if different else "yes",
        f"{plain * 1e3:.1f}",
        f"{median(times[3:6]) / plain:.2f}x",
        f"{times[8] / plain:.2f}x",
        str(len(run.graph.ops)) if run.graph else "none",
    ]


def after_the_schedule(marked_by: str) -> list[list[str]]:
    """On a tiny step, so that our share shows at all. Rounds alternate, and each side's fastest counts."""
    model, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0) if marked_by == "optimizer" else None
    batches = iter(torch.utils.data.DataLoader(range(10**9), batch_size=None))

    def seconds_per_step(count: int, between: Callable[[], None] | None) -> float:
        started = time.thread_time()
        for _ in range(count):
            if marked_by == "loader":
                next(batches)
            model(batch).sum().backward()
            if optimizer is not None:
                optimizer.step()
            if between is not None:
                between()
        return (time.thread_time() - started) / count

    plain, profiled = [], []
    for _ in range(_ROUNDS):
        plain += [seconds_per_step(20, None) for _ in range(50)]
        with torchtidy.profile() as prof:
            between = prof.step if marked_by == "prof.step()" else None
            seconds_per_step(STEPS + 1, between)
            profiled += [seconds_per_step(20, between) for _ in range(50)]
    with torchtidy.profile() as prof:
        between = prof.step if marked_by == "prof.step()" else None
        seconds_per_step(STEPS + 1, between)
        tracemalloc.start()
        seconds_per_step(100, between)
        early, _ = tracemalloc.get_traced_memory()
        seconds_per_step(2000, between)
        late, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    added = f"{(min(profiled) - min(plain)) * 1e6:+.1f} µs"
    return [
        [
            f"added to a step after the schedule, steps by {marked_by}",
            added,
            "under 10 µs, 1% of a 1 ms step",
        ],
        [
            f"Python memory gained per step, steps by {marked_by}",
            f"{(late - early) / 2000:.1f} bytes",
            "none",
        ],
    ]


def million_ops() -> list[list[str]]:
    x = torch.ones(1000)
    started = time.perf_counter()
    with torchtidy.profile() as prof:
        for _ in range(STEPS):
            for index in range(1_000_000):
                x[index % 1000]
            prof.step()
    ran = time.perf_counter()
    report = prof.report()
    return [
        [f"{STEPS} steps of a million ops", f"{ran - started:.1f} s", ""],
        ["their report", f"{time.perf_counter() - ran:.1f} s", ""],
        ["peak memory of the process", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB", ""],
        [
            "the report says that it was cut off",
            str(any("cut off" in note for note in report.warnings)),
            "True",
        ],
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--no-million", action="store_true", help="leave out the step with a million ops")
    args = parser.parse_args()
    steady_process()
    gc.freeze()  # or the search for parameters would take most of the time
    costs = [] if args.names else [row for each in _MARKERS for row in after_the_schedule(each)]
    costs += [] if args.names or args.no_million else million_ops()
    rows = [workload_row(name) for name in args.names or workloads()]
    headers = [
        "workload",
        "bit-equal (target: all)",
        "plain step, ms",
        "profiled step",
        "recorded step",
        "ops recorded",
    ]
    print_table(rows, headers)
    if costs:
        print_table(costs, ["cost", "measured", "target"])
    return int(any(row[1] != "yes" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
