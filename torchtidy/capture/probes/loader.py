"""Times DataLoader fetches, and notes how each loader is set up."""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils import data

from torchtidy import compat
from torchtidy.capture.probes.dataset import columns_of, owns_generator, whole_of
from torchtidy.capture.probes.dataset_code import keeps_state, may_draw_random, takes_plain_rows
from torchtidy.model.facts import BatchTensor, Facts, Fetch, Loader
from torchtidy.source.places import Site, site_from

_MOST_INSPECTED = 32  # of one iterator in one step; its further fetches are only timed
_MOST_LOADERS = 32
_FETCHES_CHECKED_FOR_RANDOMNESS = 4
_BEHIND_SHARE = 0.2  # of the time between two batches, spent waiting


@dataclass
class _Usage:
    """How much of the time since some moment a loader's workers, or its fetches, wanted a core."""

    elapsed_s: float = 0.0
    busy_s: float = 0.0
    last: tuple[list[int], float, float] | None = None  # the workers, the clock and their busy time

    @property
    def share(self) -> float | None:
        return min(self.busy_s / self.elapsed_s, 1.0) if self.elapsed_s else None

    def add(self, elapsed_s: float, busy_s: float) -> None:
        self.elapsed_s += elapsed_s
        self.busy_s += busy_s

    def add_workers(self, pids: list[int], busy_s: float, waited_s: float) -> None:
        now = perf_counter()
        if self.last is not None and self.last[0] == pids:
            _, then, busy_then = self.last
            # Workers that are ahead sleep, which says nothing about what a batch takes.
            if waited_s > _BEHIND_SHARE * (now - then):
                self.add((now - then) * len(pids), busy_s - busy_then)
        self.last = pids, now, busy_s


class LoaderProbe:
    def __init__(self, facts: Facts, contained: Callable[[str], AbstractContextManager[None]]) -> None:
        self._facts = facts
        self._contained = contained
        self._known: dict[tuple[object, ...], tuple[Loader, _Usage]] = {}
        self._fetches = 0
        self._sources: WeakKeyDictionary[Any, Loader] = WeakKeyDictionary()  # by iterator
        self._starts_s: WeakKeyDictionary[Any, float] = WeakKeyDictionary()  # by iterator
        self._stops_s: dict[int, float] = {}  # by dataset
        self._thread = threading.get_ident()

    def start_workers(self, start: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        started = perf_counter()
        start(iterator, *args, **kwargs)
        self._starts_s[iterator] = perf_counter() - started

    def fetch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        started = perf_counter()
        try:
            return self._fetch(next_batch, iterator)
        except StopIteration:
            if (loader := self._sources.get(iterator)) is not None and loader.starts_s:
                loader.stops_s.append(perf_counter() - started)
            elif loader is None:  # its epoch began before we looked
                self._stops_s[id(compat.loader_state(iterator).dataset)] = perf_counter() - started
            raise

    def _fetch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        # A fetch on another thread, or in a worker, is not one that the step waits for.
        if threading.get_ident() != self._thread or data.get_worker_info() is not None:
            return next_batch(iterator)
        source = self._sources.get(iterator)
        recent = source.fetches[-_MOST_INSPECTED:] if source else []
        if len(recent) == _MOST_INSPECTED and recent[0].step == self._facts.steps and not recent[-1].is_first:
            started = perf_counter()
            batch = next_batch(iterator)
            recent[-1].waited_s += perf_counter() - started
            recent[-1].count += 1
            return batch
        self._fetches += 1
        generators = _generator_states() if self._fetches <= _FETCHES_CHECKED_FOR_RANDOMNESS else None
        is_waiting = False
        with self._contained("a DataLoader"):
            is_waiting = compat.is_batch_waiting(iterator)
        busy_before, started = _busy_s(["thread-self"]), perf_counter()
        batch = next_batch(iterator)
        # Taking over a finished batch is no wait that more workers would shorten.
        waited_s = 0.0 if is_waiting else perf_counter() - started
        with self._contained("a DataLoader"):
            loader = self._note(compat.loader_state(iterator), batch, waited_s, busy_before)
            if loader is not None:
                self._sources[iterator] = loader
                if iterator in self._starts_s:
                    loader.starts_s.append(self._starts_s.pop(iterator) + waited_s)
                    if stop_s := self._stops_s.pop(id(compat.loader_state(iterator).dataset), None):
                        loader.stops_s.append(stop_s)
                loader.draws_random |= generators is not None and generators != _generator_states()
        return batch

    def _note(
        self, state: compat.LoaderState, batch: Any, waited_s: float, busy_before: float | None
    ) -> Loader | None:
        busy_after = _busy_s(state.worker_pids or ["thread-self"])
        site = site_from(sys._getframe())
        key = (site.statement, type(state.dataset), len(state.worker_pids))
        if key not in self._known:
            if len(self._known) >= _MOST_LOADERS:
                return None
            self._known[key] = _describe(state, batch, site), _Usage()
            self._facts.loaders.append(self._known[key][0])
        loader, usage = self._known[key]
        loader.fetches.append(Fetch(step=self._facts.steps, waited_s=waited_s, is_first=state.yielded == 0))
        if busy_before is not None and busy_after is not None:
            if state.worker_pids:
                usage.add_workers(state.worker_pids, busy_after, waited_s)
            else:
                usage.add(waited_s, busy_after - busy_before)
            loader.busy_share = usage.share
        return loader


def _describe(state: compat.LoaderState, batch: Any, site: Site) -> Loader:
    batching = state.index_sampler if isinstance(state.index_sampler, data.BatchSampler) else None
    whole = whole_of(state.dataset)
    collates_rows = batching is not None and state.collate is data.default_collate
    columns = columns_of(whole) if collates_rows else ()
    return Loader(
        site=site,
        dataset=type(whole).__name__,
        is_iterable=isinstance(state.dataset, data.IterableDataset),
        workers=len(state.worker_pids),
        persistent_workers=state.persistent_workers,
        batch_size=batching.batch_size if batching is not None else None,
        is_sequential=batching is not None
        and type(batching.sampler) is data.SequentialSampler
        and not batching.drop_last,
        columns=columns,
        takes_plain_rows=bool(columns) and takes_plain_rows(whole) and len(whole) == columns[0].shape[0],
        keeps_state=keeps_state(whole),
        is_tensor_dataset=type(whole) is data.TensorDataset,
        is_subset=whole is not state.dataset,
        draws_random=owns_generator(whole)
        or (bool(state.worker_pids) and any(map(may_draw_random, (whole, state.collate)))),
        batch=tuple(map(_describe_tensor, _tensors_in(batch))),
    )


def _describe_tensor(tensor: torch.Tensor) -> BatchTensor:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return BatchTensor(shape=shape, dtype=str(tensor.dtype).removeprefix("torch."), device=str(tensor.device))


def _tensors_in(batch: Any, depth: int = 3) -> list[torch.Tensor]:
    if type(batch) is torch.Tensor:
        return [batch]
    if depth == 0 or not isinstance(batch, (Mapping, list, tuple)):
        return []
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return [tensor for part in parts for tensor in _tensors_in(part, depth - 1)]


def _generator_states() -> object:
    """Python's and NumPy's global generators, which unlike torch's leave no event when they draw."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _busy_s(tasks: Iterable[int | str]) -> float | None:
    """The time that these tasks have spent on a core or queueing for one. Only Linux tells."""
    try:
        return (
            sum(sum(map(int, Path(f"/proc/{task}/schedstat").read_bytes().split()[:2])) for task in tasks)
            / 1e9
        )
    except (OSError, ValueError):
        return None
