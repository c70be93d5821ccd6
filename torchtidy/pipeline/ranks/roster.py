"""Works out which file belongs to which rank, and which files belong to another job altogether."""

from __future__ import annotations

import os
import pickle
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from torchtidy.model.summary import Summary

_RANK_IN_NAME = re.compile(r"(?<![a-z])(?:rank|worker)[-_ =]?(\d{1,6})(?!\d)", re.IGNORECASE)
_MOST_LISTED = 5


@dataclass(frozen=True, kw_only=True)
class RankFile:
    """One file's summary. It stays packed until it is merged, so that many ranks take little room."""

    path: str
    rank: int | None  # as the file itself has it
    world_size: int | None
    start_ns: int
    steps: frozenset[int]
    process: str = ""
    is_report: bool = False
    packed: bytes

    @staticmethod
    def pack(summary: Summary) -> bytes:
        return zlib.compress(pickle.dumps(summary), 1)

    def unpack(self) -> Summary:
        summary: Summary = pickle.loads(zlib.decompress(self.packed))
        return summary

    def continues(self, files: Iterable[RankFile]) -> bool:
        """Whether this is another stretch of the same run, as a repeating schedule writes them."""
        return bool(self.steps) and all(
            self.process == other.process and other.steps and self.steps.isdisjoint(other.steps)
            for other in files
        )


def assign_ranks(files: Sequence[RankFile], warnings: list[str]) -> dict[int, list[RankFile]]:
    """Each rank's files, earliest first."""
    shared_folders = len(os.path.commonprefix([_folders(file) for file in files]))  # noqa: RUF071
    files = _largest_job(files, shared_folders, warnings)
    claims: defaultdict[int, list[RankFile]] = defaultdict(list)
    unnumbered: list[RankFile] = []
    for file in files:
        rank = _stated_rank(file, shared_folders)
        (unnumbered if rank is None else claims[rank]).append(file)
    processes = _by_process(unnumbered)
    if processes and len(processes) + len(claims) > 1:
        warnings.append(
            f"No rank is recorded in {listed(file.path for file in unnumbered)}. "
            "They were numbered by name as ranks of one job: if they are separate runs, analyze each alone."
        )
    free = (rank for rank in count() if rank not in claims)
    claims.update(zip(free, processes, strict=False))

    ranks = _latest_job({rank: _runs(claims[rank]) for rank in sorted(claims)})
    others = [
        file.path
        for rank in sorted(claims)
        for file in claims[rank]
        if not any(file.start_ns == used.start_ns and _is_twin(file, used) for used in ranks.get(rank, ()))
    ]
    if others:
        warnings.append(f"The files are of more than one run, so these were left out: {listed(others)}.")
    world_size = files[0].world_size or 0
    if len(ranks) < world_size and len(files) > 1:
        missing = (str(rank) for rank in range(min(world_size, 1 << 20)) if rank not in ranks)
        warnings.append(
            f"Only {len(ranks)} of the job's {world_size} ranks are here. Missing: {listed(missing)}."
        )
    return ranks


def listed(names: Iterable[str]) -> str:
    every = [_short(name) for name in names]
    more = f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(every[:_MOST_LISTED]) + more


def _short(path: str) -> str:
    """A file's name, with its folder if only that tells the ranks apart."""
    folder, name = os.path.split(path)
    return name if re.search(r"\d", name) else os.path.join(os.path.basename(folder), name)


def _folders(file: RankFile) -> tuple[str, ...]:
    return Path(os.path.abspath(file.path)).parent.parts


def _stated_rank(file: RankFile, shared_folders: int) -> int | None:
    """The nearest name that has one. A folder that all files share, such as `lora_rank8`, is no rank."""
    if file.rank is not None:
        return file.rank
    folders = _folders(file)
    own = map(_RANK_IN_NAME.search, (os.path.basename(file.path), *reversed(folders[shared_folders:])))
    found = next(filter(None, own), None) or _RANK_IN_NAME.fullmatch(folders[-1])
    return int(found[1]) if found else None


def _largest_job(files: Sequence[RankFile], shared_folders: int, warnings: list[str]) -> list[RankFile]:
    """Files that state different job sizes cannot be one job's."""
    jobs = defaultdict(list)
    for file in files:
        if file.world_size is not None:
            jobs[file.world_size].append(file)
    if not jobs:
        return list(files)
    job = max(jobs.values(), key=lambda job: (len({file.rank for file in job}), max(f.start_ns for f in job)))
    size = job[0].world_size
    vacant = set(range(min(size or 0, 1 << 20))) - {file.rank for file in job}
    others = []
    for file in files:
        # A file that was cut off may have lost the header that followed its events.
        if file.world_size is None and _stated_rank(file, shared_folders) in vacant:
            job.append(file)
        elif file.world_size != size:
            others.append(file.path)
    if others:
        warnings.append(f"Not part of this job of {size} ranks, and left out: {listed(others)}.")
    return job


def _by_process(files: Sequence[RankFile]) -> list[list[RankFile]]:
    processes: list[list[RankFile]] = []
    latest: dict[str, list[RankFile]] = {}
    for file in files:
        # Containers give the same process id to different ranks. By name, one rank's files are neighbours.
        own = latest.get(file.process)
        if not (own and (file.continues(own) or _is_twin(file, own[-1]))):
            own = latest[file.process] = []
            processes.append(own)
        own.append(file)
    return processes


def _is_twin(file: RankFile, other: RankFile) -> bool:
    """Whether two files are one recording: a trace beside its report or its compressed copy."""
    stems = {re.sub(r"\.(?:gz|zst)\Z", "", each.path) for each in (file, other)}
    return file.is_report != other.is_report or len(stems) == 1


def _runs(files: Sequence[RankFile]) -> list[list[RankFile]]:
    """One rank's files, grouped into runs of the program, without copies. Both levels are earliest first."""
    runs: list[list[RankFile]] = []
    distinct = {file.start_ns: file for file in sorted(files, key=lambda f: (f.start_ns, f.is_report))}
    for file in distinct.values():
        if runs and file.continues(runs[-1]):
            runs[-1].append(file)
        else:
            runs.append([file])
    return runs


def _latest_job(runs: dict[int, list[list[RankFile]]]) -> dict[int, list[RankFile]]:
    """Where ranks have unequally many runs, their latest ones may be of different jobs, so time decides."""
    if len({len(own) for own in runs.values()}) == 1:
        return {rank: own[-1] for rank, own in runs.items()}
    pending = [sorted((run[0].start_ns, rank, run) for rank, own in runs.items() for run in own)]
    jobs = []  # the latest first
    while pending:
        group = pending.pop()
        job = {rank: run for _, rank, run in group}
        if len(job) == len(group):
            jobs.append(job)
        else:
            cut = int(np.diff([start_ns for start_ns, _, _ in group]).argmax()) + 1
            pending += [group[:cut], group[cut:]]
    most = max(map(len, jobs))
    return dict(sorted(next(job for job in jobs if 2 * len(job) > most).items()))
