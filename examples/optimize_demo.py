"""Trains the model of `train_demo.py` twice, as written and through `torchtidy.optimize`, and compares."""

import time
from collections.abc import Iterator
from statistics import median

import torch
from train_demo import training

import torchtidy

STEPS = 30


def timed(losses: Iterator[float]) -> Iterator[tuple[float, float]]:
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = next(losses)
        yield loss, time.perf_counter() - start


def main() -> None:
    # The two runs take turns, so that whatever else the machine is doing slows both alike.
    turns = zip(timed(training(steps=STEPS)), timed(training(torchtidy.optimize, STEPS)), strict=True)
    plain, optimized = zip(*turns, strict=True)
    plain_losses, plain_times = zip(*plain, strict=True)
    optimized_losses, optimized_times = zip(*optimized, strict=True)

    torch.testing.assert_close(torch.tensor(optimized_losses), torch.tensor(plain_losses))
    before, after = median(plain_times), median(optimized_times)
    print(
        f"\nWith torchtidy.optimize a step takes {after * 1e3:.1f} ms instead of {before * 1e3:.1f} ms",
        end=" ",
    )
    print(f"({before / after:.2f}x), and all {STEPS} losses are the same.")


if __name__ == "__main__":
    main()
