"""Hears of the calls of one module without a hook, which would turn its fast path off."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from torchtidy import compat


@contextmanager
def before_each_call(module: torch.nn.Module, listener: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    watched = weakref.ref(module)  # the user may drop it to make room for another
    before = vars(module).get(compat.MODULE_CALL_OVERRIDE)

    @compat.hide_frame_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        called: Any = watched()
        if not torch.compiler.is_compiling():
            called = _announce(called, sys._getframe(1), listener)
        return before(*args, **kwargs) if before else compat.call_module(called, *args, **kwargs)

    vars(module)[compat.MODULE_CALL_OVERRIDE] = call
    del module
    try:
        yield
    finally:
        slots = getattr(watched(), "__dict__", {})
        if slots.get(compat.MODULE_CALL_OVERRIDE) is call:
            del slots[compat.MODULE_CALL_OVERRIDE]
            slots.update({compat.MODULE_CALL_OVERRIDE: before} if before else {})


@compat.hide_from_dynamo
def _announce(
    module: torch.nn.Module, caller: FrameType, listener: Callable[[torch.nn.Module], None]
) -> torch.nn.Module:
    called: torch.nn.Module = caller.f_locals.get("self", module)  # a DataParallel replica shares `vars`
    if called is module:
        listener(module)
    return called
