"""Random streams of our own.

The default generators belong to the whole process. Seeding them and putting them back would repeat the
numbers that another thread drew in between, so our ops draw from other generators instead.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from torchtidy import compat
from torchtidy.graph.schema import parse_schema

_generators: dict[torch.device, torch.Generator] = {}


@contextmanager
def own_streams() -> Iterator[None]:
    """Random ops on this thread leave the default generators alone, and give the same numbers each time."""
    reseed()
    with compat.intercepting_random_ops(_draw):
        yield


def reseed() -> None:
    for generator in list(_generators.values()):
        generator.manual_seed(0)


def random_state(devices: Iterable[torch.device]) -> torch.Tensor:
    """The state of the streams that this thread draws from, on the CPU and on these devices."""
    return torch.cat([_current(device).get_state() for device in _with_cpu(devices)])


@contextmanager
def forked(devices: Iterable[torch.device]) -> Iterator[None]:
    """Put the streams that this thread draws from back afterwards."""
    states = [(generator, generator.get_state()) for generator in map(_current, _with_cpu(devices))]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _with_cpu(devices: Iterable[torch.device]) -> list[torch.device]:
    return sorted({torch.device("cpu"), *(device for device in devices if device.type != "meta")}, key=str)


class _DefaultGenerator:
    """A device's default generator, which not every backend hands out."""

    def __init__(self, device: torch.device) -> None:
        self._backend = torch if device.type == "cpu" else torch.get_device_module(device)
        self._where = () if device.type == "cpu" else (device,)

    def get_state(self) -> torch.Tensor:
        state: torch.Tensor = self._backend.get_rng_state(*self._where)
        return state

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, *self._where)


def _current(device: torch.device) -> torch.Generator | _DefaultGenerator:
    return _own(device) if compat.is_intercepting_random_ops() else _DefaultGenerator(device)


def _own(device: torch.device) -> torch.Generator:
    if device not in _generators:
        _generators[device] = torch.Generator(device).manual_seed(0)
    return _generators[device]


@cache
def _generator_position(op: Any) -> int | None:
    names = [argument.name for argument in parse_schema(compat.schema_text(op)).arguments]
    return names.index("generator") if "generator" in names else None


def _draw(op: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A factory such as `randn` has no tensor yet, and comes back here as `normal_`.
    tensor = next((given for given in (*args, *kwargs.values()) if isinstance(given, torch.Tensor)), None)
    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return run(*args, **kwargs)
    position = _generator_position(op)
    if position is None:
        return _with_state_lent(op, run, args, kwargs, tensor.device)
    if position >= len(args) and kwargs.get("generator") is None:
        kwargs["generator"] = _own(tensor.device)
    return run(*args, **kwargs)


def _with_state_lent(
    op: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> Any:
    """A fused dropout kernel takes no generator, so the default one holds our state for that one launch."""
    schema = parse_schema(compat.schema_text(op))
    if device.type == "cpu" or not schema.is_random(schema.bind(args, kwargs)):
        return run(*args, **kwargs)
    default, own = _DefaultGenerator(device), _own(device)
    users = default.get_state()
    default.set_state(own.get_state())
    try:
        return run(*args, **kwargs)
    finally:
        own.set_state(default.get_state())
        default.set_state(users)
