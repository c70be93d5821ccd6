"""Steps made of parts that can be timed by hand, as the truth for a profile by line.

Each part is a function that sets itself up and returns `x -> x`. All of its lines lie within that function.
"""

import copy
import inspect
import json
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from torch import nn

Part = Callable[[torch.Tensor], torch.Tensor]
_WIDTH = 256


def large_ops() -> Part:
    layers = nn.Sequential(nn.Linear(_WIDTH, 1024), nn.GELU(), nn.Linear(1024, _WIDTH))
    return lambda x: layers(x)


def small_ops() -> Part:
    def run(x: torch.Tensor) -> torch.Tensor:
        state = x[0, :8]
        for _ in range(400):
            state = (state * 0.5).tanh()
        return x + state.sum()

    return run


def costly_backward() -> Part:
    return lambda x: x + sum(x[row].sum() for row in range(200))


def pure_python() -> Part:
    def run(x: torch.Tensor) -> torch.Tensor:
        sum(number * number for number in range(150_000))
        return x

    return run


def python_between_ops() -> Part:
    def run(x: torch.Tensor) -> torch.Tensor:
        for _ in range(60):
            torch.tensor(sum(number * number for number in range(2500)))
        return x

    return run


def numpy_operator() -> Part:
    matrix = np.random.default_rng(0).random((500, 500))

    def run(x: torch.Tensor) -> torch.Tensor:
        matrix @ matrix
        return x

    return run


def numpy_call() -> Part:
    values = np.random.default_rng(0).random(1_000_000)

    def run(x: torch.Tensor) -> torch.Tensor:
        np.sort(values)
        return x

    return run


def sleep() -> Part:
    return lambda x: time.sleep(0.008) or x


def deep_copy() -> Part:
    settings = {key: [key] * 5 for key in range(2000)}
    return lambda x: copy.deepcopy(settings) and x


def native_with_the_gil() -> Part:
    text = json.dumps([{"id": key, "box": [1.5] * 4} for key in range(6000)])
    return lambda x: json.loads(text) and x


def loader() -> Part:
    class Noise(torch.utils.data.IterableDataset[torch.Tensor]):
        def __iter__(self):  # type: ignore[no-untyped-def]
            generator = np.random.default_rng(0)
            while True:
                yield torch.from_numpy(np.sort(generator.random(20_000))[:4])

    batches = iter(torch.utils.data.DataLoader(Noise(), batch_size=32))
    return lambda x: x if next(batches).numel() else x.neg()


def custom_function() -> Part:
    matrix = torch.eye(_WIDTH)

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
            time.sleep(0.002)
            return x.clone()

        @staticmethod
        def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
            sum(number * number for number in range(80_000))
            return gradient @ matrix

    return lambda x: Slow.apply(x)


PROGRAMS = {
    "six kinds": (large_ops, small_ops, pure_python, numpy_call, sleep, deep_copy),
    "backward": (large_ops, costly_backward, custom_function, small_ops),
    "no op": (numpy_operator, sleep, native_with_the_gil, numpy_call, pure_python),
    "input": (loader, python_between_ops, large_ops),
}


class Program:
    def __init__(self, name: str) -> None:
        self.name = name
        self._parts = {make.__name__: make() for make in PROGRAMS[name]}
        self._input = torch.randn(256, _WIDTH, requires_grad=True)

    def step(self) -> None:
        x = self._input
        for part in self._parts.values():
            x = part(x)
        x.sum().backward()

    def true_shares(self, steps: int = 15) -> dict[str, float]:
        rounds = [self._timed_step() for _ in range(steps)]
        return {name: median(times[name] / sum(times.values()) for times in rounds) for name in self._parts}

    def shares_in(self, lines: dict[tuple[str, int], float]) -> dict[str, float]:
        """What a profile's shares by line add up to for each part."""
        shares = {}
        for make in PROGRAMS[self.name]:
            text, first = inspect.getsourcelines(make)
            shares[make.__name__] = sum(lines.get((__file__, first + at), 0.0) for at in range(len(text)))
        return shares

    def _timed_step(self) -> dict[str, float]:
        """A part's backward begins when the gradient of its result is ready."""
        marks: list[tuple[str, float]] = []
        x = self._input
        for name, part in self._parts.items():
            marks.append((name, time.perf_counter()))
            given, x = x, part(x)
            if x is not given:
                x.register_hook(lambda _, name=name: marks.append((name, time.perf_counter())))
        marks.append(("the rest", time.perf_counter()))
        x.sum().backward()
        ends = [*(at for _, at in marks[1:]), time.perf_counter()]
        times = dict.fromkeys((name for name, _ in marks), 0.0)
        for (name, start), end in zip(marks, ends, strict=True):
            times[name] += end - start
        return times
