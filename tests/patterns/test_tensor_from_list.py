import numpy as np
import pytest
import torch

from tests.support.advice import (
    Programs,
    built,
    check_advice,
    check_silence,
    found_in_own_trace,
)

SLUG = "tensor-from-list"
programs = Programs()
pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")


@programs.slow
def legacy_constructor_over_float64_arrays(fixed):
    states = [np.random.rand(100) for _ in range(64)]

    def step():
        if fixed:
            return torch.from_numpy(np.array(states, dtype=np.float32))
        return torch.FloatTensor(states)  # slow

    return step


@programs.slow
def as_tensor_over_images(fixed):
    frames = tuple(np.random.randint(255, size=(2, 10, 10), dtype=np.uint8) for _ in range(32))

    @torch.inference_mode()
    def step():
        return torch.as_tensor(np.array(frames) if fixed else frames, dtype=torch.float32) / 255  # slow

    return step


@programs.slow
def nested_python_lists(fixed):
    tokens = np.random.randint(1000, size=(64, 128)).tolist()

    def step():
        return torch.from_numpy(np.array(tokens, dtype=np.int64)) if fixed else torch.tensor(tokens)  # slow

    return step


@programs.slow
def list_of_one_element_tensors(fixed):
    rewards = list(torch.rand(200, 1))

    def step():
        return torch.cat(rewards) if fixed else torch.tensor(rewards)  # slow

    return step


@programs.slow
def tensors_turned_into_arrays_first(fixed):
    rows = list(torch.rand(64, 100))

    def step():
        return torch.stack(rows) if fixed else torch.Tensor([row.numpy() for row in rows])  # slow

    return step


@programs.near_miss
def whole_array_and_short_lists():
    table, labels = np.random.rand(300, 300), list(range(64))
    return lambda: (torch.tensor(table, dtype=torch.float32), torch.tensor(labels), torch.tensor([[1, 2]]))


@programs.near_miss
def scalar_tensors_on_a_cpu():
    losses = list(torch.rand(200))
    return lambda: torch.tensor(losses)


@programs.near_miss
def arrays_joined_by_numpy():
    rows = [np.random.rand(100) for _ in range(64)]
    return lambda: (torch.tensor(np.stack(rows)), torch.FloatTensor(np.array(rows)))


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


@pytest.mark.parametrize(
    ("program", "dtype"),
    [(legacy_constructor_over_float64_arrays, "float32"), (nested_python_lists, "int64")],
)
def test_the_advice_keeps_the_dtype_and_needs_only_a_trace(program, dtype):
    (finding,) = found_in_own_trace(built(program, False), SLUG)
    assert f"dtype=np.{dtype})" in finding.fix
