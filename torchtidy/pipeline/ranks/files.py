"""From the files of a job's ranks to one summary."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torchtidy.errors import TorchtidyError, one_line
from torchtidy.model.run import Run
from torchtidy.model.summary import Summary
from torchtidy.pipeline.ranks.merge import merge_ranks
from torchtidy.pipeline.ranks.reduction import rank_row
from torchtidy.pipeline.ranks.roster import RankFile, assign_ranks
from torchtidy.pipeline.summarize import summarize
from torchtidy.pipeline.workers import map_on_cluster, map_on_processes
from torchtidy.report import stored
from torchtidy.rules.discovery import patterns
from torchtidy.rules.pattern import Pattern
from torchtidy.rules.settings import Settings
from torchtidy.trace import foreign
from torchtidy.trace.folders import candidates_in
from torchtidy.trace.progress import progress_bar
from torchtidy.trace.reader import read_trace

_NAMED_LIKE_A_TRACE = re.compile(r"trace|rank|worker", re.IGNORECASE)


@dataclass
class _Unused:
    reason: str  # names the file
    is_bystander: bool = False  # something else that is at home in a log folder


def summarize_ranks(
    paths: Sequence[str | os.PathLike[str]], settings: Settings, *, scheduler: str | None = None
) -> Summary:
    """`paths` are traces, the reports that single ranks wrote, or folders that hold them."""
    given = [os.fspath(path) for path in paths]
    files = _expand(given)
    own_patterns = [cls for cls in patterns().values() if not cls.__module__.startswith("torchtidy.")]
    work = partial(_reduce, settings=settings, own_patterns=own_patterns, progress=len(files) == 1)
    results = map_on_processes(work, files) if scheduler is None else map_on_cluster(work, files, scheduler)

    usable, problems = [], []
    with progress_bar("Reading ranks", len(files), "file", wanted=len(files) > 1) as advance_to:
        for done, (path, result) in enumerate(zip(files, results, strict=True), 1):
            if isinstance(result, RankFile):
                usable.append(result)
            elif isinstance(result, BaseException):
                problems.append(_failure(path, result))
            elif not result.is_bystander or path in given:
                problems.append(result.reason)
            advance_to(done)
    if not usable:
        more = f" (and {len(problems) - 1} more files cannot be read)" if len(problems) > 1 else ""
        raise TorchtidyError(problems[0] + more if problems else _nothing_in(given))

    warnings = [f"Left out: {problem}." for problem in problems]
    summary = merge_ranks(assign_ranks(usable, warnings), settings)
    summary.warnings[:0] = warnings
    summary.source = _short_source(given)
    return summary


def merge_reports(paths: Sequence[str], settings: Settings) -> Summary:
    """Those of a live run's ranks. It starts no process, since a new one would run the script again."""
    if len(paths) == 1:
        return stored.load(paths[0])
    warnings: list[str] = []
    files = [file for file in map(_reduce_report, paths) if isinstance(file, RankFile)]
    files = [replace(file, path=f"rank {file.rank}") for file in files]  # warnings name them by it
    summary = merge_ranks(assign_ranks(files, warnings), settings)
    summary.warnings[:0] = warnings
    return summary


def _short_source(given: Sequence[str]) -> str:
    """One name for them all, such as `logs/rank*`."""
    if len(given) == 1:
        return given[0]
    prefix = os.path.commonprefix(given)  # noqa: RUF071 (it may well end in the middle of a name)
    return f"{prefix}*" if os.path.basename(prefix) else os.path.dirname(prefix) or f"{len(given)} paths"


def _expand(given: Sequence[str]) -> list[str]:
    if not given:
        raise TorchtidyError("no trace was given")
    files: dict[str, str] = {}
    for path in given:
        found = candidates_in(path) if os.path.isdir(path) else [path]
        if not found:
            raise TorchtidyError(_nothing_in([path]))
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def _nothing_in(folders: Iterable[str]) -> str:
    return f"no profiler trace and no rank's .json report was found in {', '.join(folders)}"


def _failure(path: str, error: BaseException) -> str:
    return f"{path} could not be analysed: {error if isinstance(error, TorchtidyError) else one_line(error)}"


def _reduce(
    path: str, *, settings: Settings, own_patterns: Sequence[type[Pattern]], progress: bool
) -> RankFile | _Unused:
    """Runs in a worker. Receiving `own_patterns` defines those classes there, which is all they need."""
    try:
        try:
            return _reduce_trace(path, settings, progress)
        except foreign.NotATrace as error:
            if error.kind == foreign.REPORT:
                return _reduce_report(path)
            name = os.path.basename(path)
            is_broken = error.kind in foreign.NOT_JSON and ".json" in name
            return _Unused(str(error), is_bystander=not (is_broken or _NAMED_LIKE_A_TRACE.search(name)))
    except TorchtidyError as error:
        return _Unused(str(error))
    except Exception as error:
        return _Unused(_failure(path, error))


def _reduce_trace(path: str, settings: Settings, progress: bool) -> RankFile:
    trace = read_trace(path, progress=progress)
    run = Run(trace)
    summary = summarize(run, settings)
    row = rank_row(run, summary, rank=trace.header.rank or 0)
    summary.ranks = [row]
    return RankFile(
        path=path,
        rank=trace.header.rank,
        world_size=trace.header.world_size,
        start_ns=row.detail.start_ns if row.detail else 0,
        steps=frozenset(step.number for step in trace.steps),
        process=trace.threads[0][0] if trace.threads else "",
        packed=RankFile.pack(summary),
    )


def _reduce_report(path: str) -> RankFile | _Unused:
    summary = stored.load(path)
    detail = summary.ranks[0].detail if len(summary.ranks) == 1 else None
    if detail is None:
        return _Unused(
            f"{path} is a finished torchtidy report, not a trace or one rank's report", is_bystander=True
        )
    return RankFile(
        path=path,
        rank=summary.ranks[0].rank,
        world_size=detail.world_size,
        start_ns=detail.start_ns,
        steps=frozenset(),
        is_report=True,
        packed=RankFile.pack(summary),
    )
