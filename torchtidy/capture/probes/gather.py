"""Gathers the `Facts` of a live run. It only looks: no op runs, and no object of the user's is kept."""

import gc
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from torchtidy import compat
from torchtidy.capture.backward import around_backward
from torchtidy.capture.patches import wrapped
from torchtidy.capture.probes.compile import CompileProbe
from torchtidy.capture.probes.heap import describe_heap
from torchtidy.capture.probes.loader import LoaderProbe
from torchtidy.model.facts import Cleanup, Facts
from torchtidy.source.places import Site, is_framework, site_from

_MOST_CLEANUPS = 1000
_OLDEST_GENERATION = 2


class Probes:
    """Call `start`, `step` at each step's end, `look` while the model is alive, and `stop`. None raises."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._facts = Facts()
        self._loaders = LoaderProbe(self._facts, self._contained)
        self._compiler = CompileProbe(self._facts)
        self._undo = ExitStack()
        self._active = False
        self._looked = False
        self._anomalous_steps: set[int] = set()
        self._collection: tuple[Site, float] | None = None

    def start(self) -> None:
        self._active = True
        with self._contained("the process"):
            self._facts.cores = available_cores()
            self._compiler.listen()
            self._undo.callback(self._compiler.stop_listening)
            self._undo.enter_context(around_backward(self._backward))
            gc.callbacks.append(self._on_collection)
            self._undo.callback(gc.callbacks.remove, self._on_collection)
            for owner, name in compat.loader_fetch_methods():
                self._undo.enter_context(wrapped(owner, name, self._loaders.fetch))
            self._undo.enter_context(wrapped(*compat.worker_starting_method(), self._loaders.start_workers))
            for call, (owner, name) in compat.empty_cache_functions().items():
                self._undo.enter_context(wrapped(owner, name, partial(self._empty_cache, call)))

    def step(self, *, timed: bool = False) -> None:
        if not self._active:
            return
        if torch.is_anomaly_enabled():
            self._anomalous_steps.add(self._facts.steps)
        with self._contained("torch.compile"):
            self._compiler.note_compilations()
            self._compiler.listen()
        if timed:
            self._facts.timed_steps.append(self._facts.steps)
        self._facts.steps += 1

    def forget(self) -> None:
        """The steps so far were warm-up."""
        facts = self._facts
        facts.steps = 0
        self._anomalous_steps.clear()
        facts.cleanups.clear()
        facts.compilations.clear()
        for loader in facts.loaders:
            loader.fetches.clear()
            loader.starts_s.clear()

    def look(self) -> None:
        self._looked = True
        with self._contained("optimizers and modules"):
            describe_heap(self._facts)

    def stop(self) -> Facts:
        if self._active:
            self._active = False
            with self._contained("the process"):
                self._undo.close()
            # Turning it on for a step or two is how it is meant to be used.
            is_usual = 2 * len(self._anomalous_steps) > self._facts.steps
            self._facts.anomaly_mode = is_usual or torch.is_anomaly_enabled()
            with self._contained("torch.compile"):
                self._compiler.note_compilations()
                self._compiler.note_graph_breaks()
            if not self._looked:
                self.look()
        return self._facts

    @contextmanager
    def _contained(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warning = (
                f"could not inspect {subject}, so findings may be missing: {type(error).__name__}: {error}"
            )
            if warning not in self.warnings:
                self.warnings.append(warning)

    def _backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._facts.ran_backward = True
        if torch.is_anomaly_enabled():
            site = site_from(sys._getframe())
            # torch.compile turns it on for the backward pass that it traces.
            if not any(compat.COMPILED_BACKWARD_FOLDER in frame.file for frame in site.frames):
                self._anomalous_steps.add(self._facts.steps)
                self._facts.anomalous_backward = site
        return run(*args, **kwargs)

    def _note_cleanup(self, call: str, site: Site, started: float) -> None:
        if len(self._facts.cleanups) < _MOST_CLEANUPS:
            took_s = perf_counter() - started
            self._facts.cleanups.append(Cleanup(call=call, site=site, step=self._facts.steps, took_s=took_s))

    def _empty_cache(self, call: str, original: Callable[..., Any], *args: Any) -> Any:
        started = perf_counter()
        result = original(*args)
        self._note_cleanup(call, site_from(sys._getframe(1)), started)
        return result

    @compat.hide_from_dynamo
    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != _OLDEST_GENERATION:
            return
        if phase == "start":
            caller = sys._getframe().f_back
            if (
                caller is not None
                and not is_framework(caller.f_code.co_filename)
                and not _collection_was_due()
            ):
                self._collection = site_from(caller), perf_counter()
        elif self._collection is not None:
            self._note_cleanup("gc.collect", *self._collection)
            self._collection = None


def _collection_was_due() -> bool:
    """Python starts a full collection by itself only once the oldest generation is past its threshold."""
    return gc.isenabled() and gc.get_count()[_OLDEST_GENERATION] > gc.get_threshold()[_OLDEST_GENERATION]


def available_cores() -> int:
    """This rank's share of the cores that affinity and a container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # the quota is "max" where there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    with suppress(ValueError, ZeroDivisionError):
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(cores, 1)
