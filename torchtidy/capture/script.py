"""Runs a script or a module as `python` would, under a session."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from torchtidy.capture.limits import capture_mib
from torchtidy.capture.plain_loops import LoopListener, PlainLoops
from torchtidy.errors import TorchtidyError
from torchtidy.imports import after_importing
from torchtidy.source.parsed import pin_source, source_of
from torchtidy.source.places import is_framework

if TYPE_CHECKING:
    from torchtidy.capture.session import Session

    Beside = Callable[[Session], AbstractContextManager[object]]

_INTERRUPTED = 130


class Enough(SystemExit):
    """Stops the script as its own `sys.exit()` would, so that its clean-up runs."""


class Script:
    def __init__(self, command: Sequence[str], *, is_module: bool, skip: int, steps: int | None) -> None:
        self.name, *self._arguments = command
        self.session: Session | None = None  # stays None if the script never imports torch
        self.listener: LoopListener | None = None  # hears of plain loops, in place of a session
        self._is_module = is_module
        self._skip = skip
        self._steps = steps
        self._loops: PlainLoops | None = None
        self._globals: dict[str, Any] = {}  # kept, so that the model outlives the script
        self._pid = os.getpid()
        capture_mib()  # a bad setting is refused before the script runs
        if not is_module:
            check_readable(Path(self.name))
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(self.name))

    def run(self, *, on_torch: Callable[[], None] | None = None, beside: Beside | None = None) -> int:
        """Returns the code that `python` would exit with, having printed what it would print.

        The session opens, or `on_torch` is called instead, only once the script has imported torch: before
        that, it may set up its environment, such as OMP_NUM_THREADS. `beside` lasts as long as the session.
        """
        sys.argv = [self.name, *self._arguments]
        try:
            with (
                ExitStack() as hooks,
                after_importing("torch", on_torch or partial(self._open, hooks, beside)),
            ):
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

    def warnings(self, code: int, *, has_ops: bool) -> list[str]:
        assert self.session is not None
        if code:
            return [f"The script failed with exit code {code}. This covers what ran before that."]
        if not self.session.steps and not has_ops:
            return [
                "If the work runs in other processes: only ranks are followed, as mp.spawn, "
                "torchrun and Lightning start them. Use torchtidy.profile() in any other."
            ]
        return []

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
            code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
            exec(self._with_loops_marked(code) or code, vars(main))

    def _with_loops_marked(self, code: CodeType) -> CodeType | None:
        pin_source(code)
        with warnings.catch_warnings(), suppress(RecursionError):
            warnings.simplefilter("ignore")  # Python has given them once
            self._loops = PlainLoops(source_of(code.co_filename), lambda: self.listener or self.session)
            return self._loops.compile()
        return None

    def _open(self, hooks: ExitStack, beside: Beside | None) -> None:
        self.session = open_session(self._skip, self._steps, hooks, lambda: self._loops)
        if beside is not None:
            hooks.enter_context(beside(self.session))


def open_session(
    skip: int,
    steps: int | None,
    hooks: ExitStack,
    loops: Callable[[], PlainLoops | None] = lambda: None,
    *,
    at_first_work: bool = False,
) -> Session:
    """One that raises `Enough` in the program after `steps`. What it patches for that goes on `hooks`."""
    from torchtidy.capture.backward import around_backward
    from torchtidy.capture.clock import would_start_driver
    from torchtidy.capture.session import Session
    from torchtidy.capture.stopping import StopRule

    def stop_if_enough() -> None:
        if rule.is_met(loops()):
            raise Enough(0)

    session = Session(skip=skip, on_step=stop_if_enough if steps else None)
    if steps:
        rule = StopRule(session, steps)
        hooks.enter_context(around_backward(rule.optimizers.on_backward))
    # The script may yet choose its GPU, which it cannot once the driver has started.
    session.open(at_first_work=at_first_work or would_start_driver())
    return session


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
