"""Ranks that a script starts itself. Each is captured where it runs, and leaves its report to be merged."""

from __future__ import annotations

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import uuid
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_start_method
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from torchtidy.capture.script import Enough, Script, open_session
from torchtidy.errors import one_line
from torchtidy.imports import after_importing
from torchtidy.model.summary import Summary
from torchtidy.rules.settings import Settings

if TYPE_CHECKING:
    from torchtidy.capture.session import Session
    from torchtidy.report.report import Report

_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_PLAIN_FLAGS = ("-u", "-B", "-O", "-OO", "-E", "-s", "-q")
_LONGEST_WAIT_S = 180.0


def _unmade_folder() -> Path:
    return Path(tempfile.gettempdir(), f"torchtidy-{uuid.uuid4().hex}")


@dataclass(frozen=True)
class Orders:
    """What each rank is to do. The folder is made only once there is something to put in it."""

    skip: int
    steps: int | None
    settings: Settings
    benchmark: bool
    folder: Path = field(default_factory=_unmade_folder)

    def file(self, pid: int | None, suffix: str) -> Path:
        return self.folder / f"{pid}.{suffix}"

    def own_file(self, suffix: str) -> Path:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return self.file(os.getpid(), suffix)


class Followed:
    """The script's side."""

    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self._commands: list[subprocess.Popen[Any]] = []
        self._spawned: list[BaseProcess] = []  # by torch.multiprocessing.spawn
        self._others: list[BaseProcess] = []  # which are ranks if they join a process group
        self._pid = os.getpid()

    @contextmanager
    def attached(self, session: Session) -> Iterator[None]:
        from torchtidy.capture.patches import wrapped

        with (
            wrapped(subprocess.Popen, "__init__", self._open_command),
            wrapped(BaseProcess, "start", partial(self._start, session)),
            wrapped(BaseProcess, "join", self._join),
        ):
            yield

    @property
    def has_ranks(self) -> bool:
        return bool(self._commands or self._spawned or self.orders.folder.exists())

    def merged(self, own: Report | None, *, wait: bool) -> Summary | None:
        """The job's summary, where any other rank left a report. `own` is this process's, if it is a rank."""
        from torchtidy.pipeline.ranks.files import merge_reports

        orders = self.orders
        try:
            awaited = self._wait(_LONGEST_WAIT_S if wait else 0.0)
            if not any(orders.folder.glob("*.json")):
                return None
            if own is not None:
                _leave(own, orders)
            summary = merge_reports(sorted(map(str, orders.folder.glob("*.json"))), orders.settings)
            if missing := sum(not orders.file(pid, "json").exists() for pid in awaited):
                summary.incomplete = f"{missing} of the ranks that the script started left no report"
                summary.warnings.append(f"The check is incomplete: {summary.incomplete}.")
            return summary
        finally:
            shutil.rmtree(orders.folder, ignore_errors=True)

    def _wait(self, most_s: float) -> list[int | None]:
        deadline = monotonic() + most_s
        joined = [each for each in self._others if self.orders.file(each.pid, "ended").exists()]
        for process in (*self._spawned, *joined):
            process.join(max(deadline - monotonic(), 0))
        for command in self._commands:
            with suppress(subprocess.TimeoutExpired):
                command.wait(max(deadline - monotonic(), 0))
        return [*(each.pid for each in (*self._spawned, *joined)), *(each.pid for each in self._commands)]

    def _open_command(
        self, start: Callable[..., None], popen: Any, args: Any, *rest: Any, **named: Any
    ) -> None:
        """As Lightning and torchrun start theirs."""
        is_rank = os.getpid() == self._pid and _gives_a_rank(named.get("env") or {})
        command = self._followed_command(args) if is_rank and not named.get("shell") else None
        start(popen, command or args, *rest, **named)
        if command:
            self._commands.append(popen)

    def _followed_command(self, args: Any) -> list[Any] | None:
        if not isinstance(args, (list, tuple)) or not args or not _is_this_python(args[0]):
            return None
        script = next((at for at, word in enumerate(args) if at and word not in _PLAIN_FLAGS), 0)
        first, *rest = map(os.fsdecode, args[script:])
        is_module = first == "-m" and rest and rest[0] != "torchtidy"
        if not script or (first.startswith("-") and not is_module):
            return None
        orders = urlsafe_b64encode(pickle.dumps(self.orders)).decode()
        return [*args[:script], "-m", __name__, orders, *args[script:]]

    def _start(self, session: Session, start: Callable[..., None], process: BaseProcess) -> None:
        from torchtidy.capture.tracing import frames_from

        callers = {frame.f_globals.get("__name__") for frame in frames_from(sys._getframe())}
        is_spawned = "torch.multiprocessing.spawn" in callers
        # The workers of loaders and pools are daemons.
        if os.getpid() != self._pid or (process.daemon and not is_spawned) or "run" in vars(process):
            return start(process)
        if (getattr(process, "_start_method", None) or get_start_method()) == "fork":
            session.release_profiler()
        number = len(self._spawned) if is_spawned else None
        vars(process)["run"] = partial(_run_process, self.orders, process, number)
        try:
            start(process)
        finally:
            del vars(process)["run"]
        return (self._spawned if is_spawned else self._others).append(process)

    def _join(self, join: Callable[..., None], process: BaseProcess, *args: Any, **named: Any) -> None:
        """What the script does after its ranks would miss their results, so it stops where they did."""
        join(process, *args, **named)
        is_ours = os.getpid() == self._pid and process in (*self._spawned, *self._others)
        if is_ours and process.exitcode == 0 and self.orders.file(process.pid, "stopped").exists():
            raise Enough(0)


def _gives_a_rank(environment: Mapping[str, str]) -> bool:
    return any(environment.get(name) not in (None, os.environ.get(name)) for name in _RANK_VARIABLES)


def _is_this_python(program: Any) -> bool:
    return shutil.which(os.fsdecode(program)) == sys.executable


def _run_process(orders: Orders, process: BaseProcess, number: int | None) -> None:
    """In place of `process.run`. `number` is its rank, unless a process group gives it another."""
    sessions: list[Session] = []
    with ExitStack() as hooks:

        def begin() -> None:
            sessions.append(open_session(orders.skip, orders.steps, hooks, at_first_work=number is None))

        def on_group(put: Callable[[object], None], group: object) -> None:
            put(group)
            if not sessions:  # the group is not yet whole, and a profiler would ask about it
                begin()

        def begin_with_group() -> None:
            from torchtidy import compat
            from torchtidy.capture.patches import wrapped

            if sys.modules["torch"].distributed.is_available():
                hooks.enter_context(wrapped(*compat.DEFAULT_GROUP_SETTER, on_group))

        hooks.enter_context(after_importing("torch", begin_with_group if number is None else begin))
        try:
            type(process).run(process)
        except BaseException as error:
            if sessions:
                sessions[0].close(interrupted=True)
                if isinstance(error, Enough):
                    orders.own_file("stopped").touch()
                has_failed = not (isinstance(error, SystemExit) and not error.code)
                _report(sessions[0], orders, number or 0, has_failed=has_failed)
            raise
        if sessions:
            _report(sessions[0], orders, number or 0, has_failed=False)


def _run_command(orders: Orders, command: list[str]) -> int:
    is_module = command[0] == "-m"
    script = Script(command[is_module:], is_module=is_module, skip=orders.skip, steps=orders.steps)
    given = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "")
    code = script.run()
    if script.session is not None:
        _report(script.session, orders, int(given) if given.isdecimal() else 0, has_failed=bool(code))
    return code


def _report(session: Session, orders: Orders, number: int, *, has_failed: bool) -> None:
    """A rank that failed ends at once, since the others may be waiting for it."""
    from torchtidy.capture.rank import Rank
    from torchtidy.capture.results import run_of
    from torchtidy.pipeline.flow import REPLAY_BUDGET_S
    from torchtidy.pipeline.live import report_of
    from torchtidy.rules.budget import Budget

    try:
        orders.own_file("ended").touch()
        budget, rank = Budget(REPLAY_BUDGET_S), session.rank or Rank(number, 0)
        run, benchmark = run_of(session, sys.argv[0]), orders.benchmark and not has_failed
        _leave(report_of(run, orders.settings, rank, benchmark=benchmark, budget=budget), orders)
    except Exception as error:
        print(f"torchtidy: rank {number} could not report: {one_line(error)}", file=sys.stderr)


def _leave(report: Report, orders: Orders) -> None:
    from torchtidy.report import stored
    from torchtidy.report.report import summary_of

    partial_file = orders.own_file("part")
    partial_file.write_text(stored.render(summary_of(report)), encoding="utf-8")
    partial_file.replace(orders.own_file("json"))


if __name__ == "__main__":
    sys.exit(_run_command(pickle.loads(urlsafe_b64decode(sys.argv[1])), sys.argv[2:]))
