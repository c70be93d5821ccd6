"""`optimize` must never cost: its first call, numbers and speed on each case of `benchmarks/libraries`.

    python -m benchmarks.optimize_libraries [CASE]...

Each case has a process of its own. The speed is that of the calls after the first three, in turns with an
eager twin, so it includes the calls in which `optimize` tries the original.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from statistics import median

import torch

import torchtidy
from benchmarks.cases import Case, cases, in_own_process
from benchmarks.harness import interleaved, print_table, steady_process
from benchmarks.libraries.common import seed
from torchtidy.measure.equivalence import tensor_difference

_CHECKED_STEPS = 3
_ROUNDS, _FEW_ROUNDS, _LONG_STEP_S = 31, 11, 0.2
_LONGEST_FIRST_CALL_S, _LOWEST_SPEEDUP = 30, 0.95


@dataclass
class Result:
    first_call_s: float
    numbers: str
    speedup: float
    own_timing: str
    passes: list[str]


def measure(case: Case) -> Result:
    eager, fast = case.build(False), torchtidy.optimize(case.build(False))
    seconds, verdicts = [], []
    for number in range(_CHECKED_STEPS):
        seed(number)
        wanted = eager()
        seed(number)
        start = time.perf_counter()
        got = fast()
        seconds.append(time.perf_counter() - start)
        verdicts.append(
            "DIFFER" if tensor_difference(wanted, got) else "same" if wanted.equal(got) else "close"
        )
    rounds = _FEW_ROUNDS if min(seconds) > _LONG_STEP_S else _ROUNDS
    before, after = interleaved([eager, fast], rounds, warm_up=0)
    rewrites = fast.rewrites
    return Result(
        seconds[0],
        min(verdicts, key=["DIFFER", "close", "same"].index),
        median(old / new for old, new in zip(before, after, strict=True)),
        ", ".join(f"{each.speedup:.2f}x{', dropped' * each.dropped}" for each in rewrites.timings),
        sorted({entry.name for entry in rewrites.applied}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CASE")
    torch.compiler.reset()  # which imports Dynamo, as making an optimizer does
    results, crashed = {}, []
    for case in cases("libraries", names=parser.parse_args().names):
        try:
            results[case.name] = in_own_process(measure, case)
            print(case.name, results[case.name], file=sys.stderr)
        except RuntimeError as error:
            crashed.append(case.name)
            print(f"{case.name}: {error}")
    rows = [
        [
            name,
            f"{it.first_call_s:.1f}",
            it.numbers,
            f"{it.speedup:.2f}x",
            it.own_timing,
            ", ".join(it.passes),
        ]
        for name, it in results.items()
    ]
    print_table(rows, ["case", "first call s", "numbers", "speedup", "by its own timing", "passes"])
    misses = {
        "Crashed": crashed,
        "Other numbers": [name for name, it in results.items() if it.numbers == "DIFFER"],
        f"First call over {_LONGEST_FIRST_CALL_S} s": [
            name for name, it in results.items() if it.first_call_s > _LONGEST_FIRST_CALL_S
        ],
        f"Under {_LOWEST_SPEEDUP}x": [name for name, it in results.items() if it.speedup < _LOWEST_SPEEDUP],
    }
    for title, names in misses.items():
        print(f"{title}: {', '.join(names) or 'none'} (target: none)")
    raise SystemExit(any(misses.values()))


if __name__ == "__main__":
    steady_process()
    main()
