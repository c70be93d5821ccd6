"""Runs a script or a module as `python` would, under a session."""

from __future__ import annotations

import builtins
import linecache
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from torchtidy.errors import TorchtidyError
from torchtidy.imports import after_importing
from torchtidy.source.places import is_framework

if TYPE_CHECKING:
    from torchtidy.capture.session import Session

_INTERRUPTED = 130
_MOST_BATCHES_BEFORE_AN_OPTIMIZER = 1024
# A script may evaluate, or measure its data, before it makes its optimizer.
_TRAINING = re.compile(r"^[^#]*(?:\boptim\.\w+\(|\b(?:Adam|AdamW|SGD)\(|\.fit\(|trainer\.train\()")
_SPAWNING = re.compile(r"^[^#]*(?:\b(?:spawn|start_processes|Process|notebook_launcher)\(|ddp_spawn)")


class _Enough(SystemExit):
    """Stops the script as its own `sys.exit()` would, so that its clean-up runs."""


class Script:
    def __init__(self, command: Sequence[str], *, is_module: bool, skip: int, steps: int | None) -> None:
        self.name, *self._arguments = command
        self.session: Session | None = None  # stays None if the script never imports torch
        self._is_module = is_module
        self._skip = skip
        self._steps = steps
        self._trains: bool | None = None
        self._globals: dict[str, Any] = {}  # kept, so that the model outlives the script
        self._pid = os.getpid()
        if not is_module:
            check_readable(Path(self.name))
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(self.name))

    def run(self, *, on_torch: Callable[[], None] | None = None) -> int:
        """Returns the code that `python` would exit with, having printed what it would print.

        The session opens, or `on_torch` is called instead, only once the script has imported torch: before
        that, it may set up its environment, such as OMP_NUM_THREADS.
        """
        sys.argv = [self.name, *self._arguments]
        try:
            with after_importing("torch", on_torch or self._open):
                try:
                    self._execute()
                finally:
                    if self.session is not None:
                        self.session.close(interrupted=sys.exc_info()[0] is not None)
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            if isinstance(error, ImportError) and _from_script(error.__traceback__) is None:
                raise TorchtidyError(f"cannot run {self.name}: {error}") from None
            return _exit_code(error)
        if os.getpid() != self._pid:  # a fork of the script has nothing to report
            raise SystemExit(0)
        return 0

    def warnings(self, code: int) -> list[str]:
        assert self.session is not None
        if code:
            return [f"The script failed with exit code {code}. This covers what ran before that."]
        if not self.session.steps and self._mentions(_SPAWNING):
            return [
                "Processes that the script starts are not profiled. Launch it with "
                "`torchrun -m torchtidy run`, or use torchtidy.profile() in each of them."
            ]
        return []

    def mentions_training(self) -> bool:
        return self._mentions(_TRAINING)

    def _execute(self) -> None:
        if self._is_module:
            self._globals = runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        elif os.path.isdir(self.name):
            self._globals = runpy.run_path(os.path.abspath(self.name), run_name="__main__")
        else:
            # Not by runpy, which would change `sys.argv[0]` and remove `__main__` before exit handlers run.
            path = os.path.abspath(self.name)
            main = sys.modules["__main__"] = ModuleType("__main__")
            vars(main).update(
                __file__=path, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
            )
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))

    def _open(self) -> None:
        from torchtidy.capture.session import Session

        self.session = Session(skip=self._skip, on_step=self._stop_if_enough if self._steps else None)
        self.session.open()

    def _stop_if_enough(self) -> None:
        assert self.session is not None and self._steps is not None
        if self.session.steps >= self._skip + self._steps and not self._awaits_optimizer(self.session):
            raise _Enough(0)

    def _awaits_optimizer(self, session: Session) -> bool:
        """Batches of validation or of a long accumulation are not the steps that were asked for."""
        import torch

        from torchtidy.capture.heap import instances_of
        from torchtidy.capture.steps import Signal

        if session.detector.signal >= Signal.OPTIMIZER or session.steps > _MOST_BATCHES_BEFORE_AN_OPTIMIZER:
            return False
        if self._trains is None:
            self._trains = self.mentions_training() or bool(instances_of(torch.optim.Optimizer))
        return self._trains

    def _mentions(self, pattern: re.Pattern[str]) -> bool:
        main = self._globals.get("__file__") or getattr(sys.modules["__main__"], "__file__", None)
        return any(map(pattern.search, linecache.getlines(main or "")))


def check_readable(path: Path) -> None:
    if path.is_dir() and not (path / "__main__.py").is_file():
        raise TorchtidyError(f"cannot run {path}: it is a folder with no __main__.py")
    if not path.exists():
        is_python = path.name.startswith(("python", "torchrun"))
        advice = f": name the script itself, without `{path}`" if is_python else ""
        raise TorchtidyError(f"cannot run {path}: no such file{advice}")
    if not os.access(path, os.R_OK):
        raise TorchtidyError(f"cannot run {path}: it is not readable")


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        sys.excepthook(
            type(error), error.with_traceback(_from_script(error.__traceback__)), error.__traceback__
        )
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None or isinstance(error.code, int):
        return error.code or 0
    print(error.code, file=sys.stderr)
    return 1


def _from_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and is_framework(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    return traceback
