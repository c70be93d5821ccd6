"""What Python keeps between calls must change under `optimize` just as it does without."""

import bisect
import collections
import contextvars
import functools
import heapq
import itertools
import queue
import random
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import torchtidy
from tests.support.optimized import names, slow

X = torch.ones(2)


def push(items):
    items.append(len(items) + sum(items))
    return sum(items)


def push_tensor(items):
    items.append(X * (1 + len(items)))
    return sum(items)


def push_left(items):
    items.appendleft(items[0] + 1)
    return sum(items)


def rotate(items):
    items.rotate()
    return items[0]


def shuffle(state):
    state[0].shuffle(state[1])
    return state[1][0]


def count(counts):
    counts["calls"] += 1
    return counts["calls"]


def refresh(recent):
    recent.move_to_end(oldest := next(iter(recent)))
    return recent[oldest]


def move_to_back(recent):
    oldest = next(iter(recent))
    recent[oldest] = recent.pop(oldest)
    return recent[oldest]


def add_one(holder):
    holder.calls = getattr(holder, "calls", 0) + 1
    return holder.calls


def set_variable(variable):
    variable.set(variable.get() + 1)
    return variable.get()


def cached_noise():
    return functools.lru_cache(lambda width: torch.randn(width))


def cached_setting():
    settings = [1]
    return settings, functools.cache(lambda: settings[0])


def change_then_read(state):
    state[0][0] += 1
    return state[1]()


def change_cached(table):
    return table(2).add_(1)


def features():
    class Features:
        @functools.cached_property
        def once(self):
            return torch.randn(2)

        @functools.cache  # noqa: B019
        def method(self):
            return torch.randn(2)

        @property
        @functools.cache  # noqa: B019
        def field(self):
            return torch.randn(2)

        @staticmethod
        @functools.cache
        def static():
            return torch.randn(2)

    return Features()


def reseed(_):
    random.seed(3)
    return random.random()


def new_deque(holder):
    if not hasattr(holder, "items"):
        holder.items = collections.deque([1], maxlen=2)
    return push(holder.items)


# How the state is made, and what each call does with it.
STATES = {
    "Random": (lambda: random.Random(0), lambda rng: rng.uniform(0, 1)),
    "Random's method": (lambda: random.Random(0).random, lambda draw: draw()),
    "Random's subclass": (lambda: type("Own", (random.Random,), {})(0), lambda rng: rng.random()),
    "Random's shuffle": (lambda: (random.Random(0), [*range(9)]), shuffle),
    "a new Random": (lambda: 5, lambda seed: random.Random(seed).random()),
    "random.randint": (lambda: 99, lambda top: random.randint(0, top)),
    "random.choice": (lambda: [*range(99)], lambda items: random.choice(items)),
    "random.gauss": (lambda: 1, lambda scale: random.gauss(0, scale)),
    "a random branch": (lambda: 0.5, lambda rate: 1 if random.random() < rate else 2),
    "random.seed": (lambda: None, reseed),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "torch's generator": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand(2, generator=g)),
    "a bounded deque": (lambda: collections.deque([1], maxlen=2), push),
    "a bounded deque of tensors": (lambda: collections.deque(maxlen=2), push_tensor),
    "a bounded deque's left": (lambda: collections.deque([1], maxlen=2), push_left),
    "a deque made in a call": (types.SimpleNamespace, new_deque),
    "a deque": (lambda: collections.deque([1]), push),
    "a rotated deque": (lambda: collections.deque([1, 2, 3]), rotate),
    "a list": (lambda: [1], push),
    "a set": (lambda: {1, 8, 64, 3, 9, 77, 5}, lambda items: items.pop()),
    "a Counter": (collections.Counter, count),
    "a defaultdict": (lambda: collections.defaultdict(int), count),
    "an OrderedDict": (lambda: collections.OrderedDict(a=1, b=2, c=3), refresh),
    "a dict's order": (lambda: {"a": 1, "b": 2, "c": 3}, move_to_back),
    "a heap": (lambda: [1, 5, 9], lambda heap: heapq.heapreplace(heap, heap[0] + 7)),
    "a sorted list": (lambda: [1, 9], lambda items: bisect.insort(items, len(items)) or items[-2]),
    "a queue": (queue.SimpleQueue, lambda items: items.put(1) or items.qsize()),
    "an array": (lambda: np.zeros(1), lambda array: np.add(array, 1, out=array).item()),
    "count": (itertools.count, lambda items: next(items)),
    "cycle": (lambda: itertools.cycle([1, 2, 3]), lambda items: next(items)),
    "a list's iterator": (lambda: iter([*range(9)]), lambda items: next(items)),
    "a tuple's iterator": (lambda: iter((*range(9),)), lambda items: next(items)),
    "a range's iterator": (lambda: iter(range(9)), lambda items: next(items)),
    "a generator": (lambda: (n * n for n in range(9)), lambda items: next(items)),
    "a loop over an iterator": (lambda: iter(range(99)), lambda items: sum(itertools.islice(items, 2))),
    "a thread's local": (threading.local, add_one),
    "a function's attribute": (lambda: lambda: None, add_one),
    "a class's attribute": (lambda: type("Holder", (), {}), add_one),
    "a context variable": (lambda: contextvars.ContextVar("calls", default=0), set_variable),
    "lru_cache": (cached_noise, lambda noise: noise(2)),
    "a cached number": (cached_setting, change_then_read),
    "a cached tensor that changes": (lambda: functools.cache(lambda n: torch.zeros(n)), change_cached),
    "cached_property": (features, lambda held: held.once),
    "a cached method": (features, lambda held: held.method()),
    "a cache under a property": (features, lambda held: held.field),
    "a cached static method": (features, lambda held: held.static()),
    "a lazy layer": (lambda: nn.LazyLinear(2), lambda layer: torch.rand(2) + layer(X) + torch.rand(2)),
    "a layer built in the call": (lambda: 2, lambda width: nn.Linear(width, width)(X)),
    "a dropout built in the call": (lambda: 0.5, lambda rate: nn.Dropout(rate)(X)),
}


# One for each way in which tracing is stopped.
QUICK = {"Random", "a bounded deque", "an OrderedDict", "a heap", "lru_cache", "a lazy layer"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in STATES]
)
def test_state_changes_as_it_does_without_optimize(name):
    make, use = STATES[name]
    seen = []
    for wrap in (lambda function: function, torchtidy.optimize):
        random.seed(0), torch.manual_seed(0)
        state = make()
        step = wrap(lambda x: slow(x) + use(state))  # noqa: B023
        with warnings.catch_warnings(record=True) as warned:
            seen.append(([step(X) for _ in range(4)], random.random(), torch.rand(1), len(warned)))
    torch.testing.assert_close(*seen)


def test_the_clock_goes_on():
    fast = torchtidy.optimize(lambda x: (slow(x), time.perf_counter()))
    readings = [fast(X)[1] for _ in range(3)]
    assert readings == sorted(set(readings)) and names(fast) == {"fuse-native"}
