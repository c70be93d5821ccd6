"""The ranks of one job side by side: how long each waited for the others in each collective.

A collective ends on all its ranks at once, so the rank that came last has the shortest one, and whatever
the others have beyond that is waiting. That needs no common clock.
"""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchtidy.model.finding import Finding
from torchtidy.model.match import Match, Skip
from torchtidy.model.run import Run
from torchtidy.model.summary import RankDetail, RankRow
from torchtidy.rules.pattern import Pattern
from torchtidy.trace.columns import Column, Mask

Floats = NDArray[np.float64]

# Two collectives are the same one if they end this close together, once the clocks' offset is taken off.
_END_TOLERANCE_SHARE = 0.5
_END_TOLERANCE_NS = 200_000


class RankWaits(NamedTuple):
    seconds: Floats  # ranks by collectives; NaN where a rank took no part
    step: Column  # of each collective, counted from 0
    lead_up: list[str]  # what the rank that came last to each had been doing

    @property
    def step_count(self) -> int:
        return int(self.step.max(initial=-1)) + 1

    def per_step(self, values: Floats | Mask) -> Floats:
        """Sum one value per collective into one per step."""
        return np.bincount(self.step, np.nan_to_num(values), self.step_count).astype(np.float64)


class _Series(NamedTuple):
    """One rank's collectives of one kind in one step."""

    end: Column
    duration: Column
    exposed: Column
    lead_up: list[str]


_Key = tuple[int, tuple[str, str]]  # the step and the kind
_Group = dict[int, _Series]  # by the rank's position in the job


class RankRecording:
    """A rank's details from all its files, in a compact form with names shared between ranks."""

    def __init__(self, details: Sequence[RankDetail]) -> None:
        first = details[0]
        ends = first.collectives.end_ns
        self.until_first_collective_s = (ends[0] - first.start_ns) / 1e9 if ends else np.nan
        self.activities_s = _mean_times([detail.activities_s for detail in details])
        self.functions_s = _mean_times([detail.functions_s for detail in details])
        self.series: dict[_Key, _Series] = {}
        for collectives in (detail.collectives for detail in details):
            columns = np.array(
                [collectives.end_ns, collectives.duration_ns, collectives.exposed_ns], np.int64
            )
            positions = defaultdict(list)
            for position, key in enumerate(zip(collectives.step, collectives.kind, strict=True)):
                positions[key].append(position)
            for (step, kind), chosen in positions.items():
                end, duration, exposed = columns[:, chosen]
                lead_up = [sys.intern(collectives.lead_up[position]) for position in chosen]
                self.series[step, collectives.kinds[kind]] = _Series(end, duration, exposed, lead_up)


@dataclass(eq=False)
class Job:
    rows: list[RankRow]  # by rank
    recordings: list[RankRecording]  # one for each row

    @cached_property
    def step_time_s(self) -> float:
        return median(row.step_time_s for row in self.rows)

    @cached_property
    def waits(self) -> RankWaits:
        return _waits(self.recordings)

    @cached_property
    def step_waits_s(self) -> Floats:
        """Ranks by steps. NaN where a rank's files lack the step."""
        per_step = self.waits.per_step
        return np.array([np.where(per_step(own >= 0), per_step(own), np.nan) for own in self.waits.seconds])

    @cached_property
    def typical_waits_s(self) -> Floats:
        """Each rank's median over the steps. NaN for one that could not be compared."""
        known = (waits_s[~np.isnan(waits_s)] for waits_s in self.step_waits_s)
        return np.array([np.median(waits_s) if len(waits_s) else np.nan for waits_s in known])


class JobPattern(Pattern):
    """A pattern that shows only between ranks. Its findings' `ranks` are those that hold the job up."""

    compares_ranks = True

    def check(self, run: Run) -> Iterable[Match]:
        if (run.trace.header.world_size or 1) > 1:
            raise Skip(
                "needs the other ranks too: give `torchtidy analyze` the folder that has every rank's file"
            )
        return ()

    @abstractmethod
    def compare(self, job: Job) -> Iterable[Finding]:
        """Yield what the comparison shows, or raise `Skip`."""


def _waits(recordings: Sequence[RankRecording]) -> RankWaits:
    paired = _pair_up(recordings)
    offsets = _clock_offsets(group for _, group in paired)
    blocks = [np.empty((len(recordings), 0))]
    steps: list[int] = []
    lead_ups: list[str] = []
    for step, group in paired:
        ranks, series = list(group), list(group.values())
        duration = np.array([each.duration for each in series])
        end = np.array([group[rank].end - series[0].end - offsets[rank, ranks[0]] for rank in ranks])
        tolerance = np.maximum(_END_TOLERANCE_SHARE * duration.max(axis=0), _END_TOLERANCE_NS)
        same = np.flatnonzero(np.ptp(end, axis=0) <= tolerance)
        # Waiting while other work runs costs nothing.
        wait = np.minimum(duration - duration.min(axis=0), [each.exposed for each in series])
        block = np.full((len(recordings), len(same)), np.nan)
        block[ranks] = wait[:, same] / 1e9
        blocks.append(block)
        steps += [step] * len(same)
        last = duration.argmin(axis=0)
        lead_ups += [series[last[index]].lead_up[index] for index in same]
    return RankWaits(
        np.hstack(blocks), np.unique(np.array(steps, np.int64), return_inverse=True)[1], lead_ups
    )


def _pair_up(recordings: Sequence[RankRecording]) -> list[tuple[int, _Group]]:
    """For each step and kind of collective, the ranks that ran it the usual number of times."""
    groups: defaultdict[_Key, _Group] = defaultdict(dict)
    for rank, recording in enumerate(recordings):
        for key, series in recording.series.items():
            groups[key][rank] = series
    paired = []
    for (step, _), group in sorted(groups.items()):
        usual, ranks = Counter(len(series.end) for series in group.values()).most_common(1)[0]
        if ranks > 1:
            paired.append(
                (step, {rank: series for rank, series in group.items() if len(series.end) == usual})
            )
    return paired


def _clock_offsets(groups: Iterable[_Group]) -> dict[tuple[int, int], float]:
    """Of each rank from the first rank of its group."""
    differences = defaultdict(list)
    for group in groups:
        first = next(iter(group))
        for rank, series in group.items():
            differences[rank, first].append(series.end - group[first].end)
    return {pair: float(np.median(np.concatenate(values))) for pair, values in differences.items()}


def _mean_times(times_s: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(sys.intern(name) for times in times_s for name in times)
    return {name: sum(times.get(name, 0.0) for times in times_s) / len(times_s) for name in names}
