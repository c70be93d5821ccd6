"""How long a step waits for each DataLoader. The loader patterns divide these waits between them."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import mean, median

from torchtidy.costs.timeline import critical_s
from torchtidy.model.facts import Facts, Fetch, Loader
from torchtidy.model.run import Run
from torchtidy.source.places import Frame, Site, is_framework
from torchtidy.trace.trace import Event

_FETCH = r"^enumerate\(DataLoader\)#"
_FEWEST_ROWS = 16
_FEWEST_STARTS = 3  # of workers, for their restarts to be the rule
_ROW_OPS = frozenset({"aten::select", "aten::as_strided"})
# In a trace, rows that are only looked up keep the ops this dense. Reading or decoding leaves gaps between
# them.
_LEAST_OP_SHARE = 0.25


@dataclass(kw_only=True)
class Wait:
    site: Site
    events: list[Event]  # the profiled fetches
    loader: Loader | None  # live runs only
    has_workers: bool
    waited_s: float  # per step
    step_s: float  # a step with that wait in it
    fetches: float  # per step
    rows: int | None  # in a batch, where they are looked up in memory one by one
    restarts: float = 0.0  # of its workers, per step

    @property
    def restarts_s(self) -> float:
        """Per step, what it takes to stop the workers and start them again."""
        if self.loader is None or not self.restarts:
            return 0.0
        return self.restarts * (median(self.loader.starts_s) + median(self.loader.stops_s or [0.0]))

    def exposed_s(self, run: Run) -> float:
        """The part of the wait that no queued device work hides."""
        if not run.trace.kernel_count or not self.events:
            return self.waited_s
        return min(self.waited_s, critical_s(run, self.events))


def loader_waits(run: Run) -> list[Wait]:
    fetches = [event for event in run.trace.matching(_FETCH) if _holds_up_a_step(event)]
    if run.facts is not None:
        waits = [_live_wait(run, run.facts, loader, fetches) for loader in run.facts.loaders]
    else:
        groups = defaultdict(list)
        for event in fetches:
            groups[event.name, event.site.statement].append(event)
        waits = [_traced_wait(run, events) for events in groups.values()]
    return [wait for wait in waits if wait.waited_s > 0 or wait.restarts]


def draws_random_numbers(run: Run) -> bool:
    """Each new iterator of a DataLoader draws a seed, so another way of loading shifts all later draws."""
    if run.graph is None:
        return True
    innermost = (op.site.frames[:1] for op in run.graph.ops if op.random)
    return not all(frames and _is_in_loader(frames[0]) for frames in innermost)


def _is_in_loader(frame: Frame) -> bool:
    return frame.file.endswith("dataloader.py") and is_framework(frame.file)


def _holds_up_a_step(fetch: Event) -> bool:
    """A prefetching thread's fetches lie beneath no step."""
    return not fetch.trace.steps or any(above.name.startswith("ProfilerStep") for above in fetch.ancestors())


def _has_workers(fetch: Event) -> bool:
    return "MultiProcessing" in fetch.name


def _live_wait(run: Run, facts: Facts, loader: Loader, fetches: list[Event]) -> Wait:
    events = [event for event in fetches if _has_workers(event) == bool(loader.workers)]
    if len(facts.loaders) > 1:
        events = [event for event in events if _statement_of(run, event) in (None, loader.site.statement)]
    # An epoch's first batch waits for the workers to start. That is the rule only where epochs are very
    # short.
    firsts = facts.by_step((fetch.step, fetch.is_first) for fetch in loader.fetches)
    skip_firsts = loader.workers and (median(firsts) < 1 or run.is_recurring)
    counted = [fetch for fetch in loader.fetches if not (skip_firsts and fetch.is_first)]
    per_step = median(facts.by_step((fetch.step, fetch.count) for fetch in loader.fetches))
    waits = facts.by_step((fetch.step, fetch.waited_s) for fetch in counted)
    waited_s, step_s = median(waits), run.step_time_s
    if loader.workers and per_step:
        # Workers deliver in bursts, so the typical step may not wait although the average one does.
        waited_s = max(mean(waits), _mean_wait_throughout(facts, counted))
        step_s = max(mean(run.unprofiled_steps_s or [step_s]) - mean(waits), 0.0) + waited_s
    rows = min(loader.batch_size or 0, loader.columns[0].shape[0]) if loader.columns else 0
    return Wait(
        site=loader.site,
        events=events,
        loader=loader,
        has_workers=loader.workers > 0,
        waited_s=waited_s,
        step_s=step_s,
        fetches=per_step,
        rows=rows if rows >= _FEWEST_ROWS else None,
        restarts=_restarts(run, facts, loader),
    )


def _restarts(run: Run, facts: Facts, loader: Loader) -> float:
    """Per step. Those in a long step that was captured on its own are counted there."""
    in_long_step = run.recurring.facts.loaders if run.recurring and run.recurring.facts else []
    if any(other.starts_s and other.site.statement == loader.site.statement for other in in_long_step):
        return 0.0
    is_the_rule = run.is_recurring or len(loader.starts_s) >= _FEWEST_STARTS
    return len(loader.starts_s) / max(facts.steps, 1) if is_the_rule else 0.0


def _mean_wait_throughout(facts: Facts, fetches: list[Fetch]) -> float:
    """Workers get ahead while the profiler starts and stops, so the timed steps alone can miss their wait."""
    totals = dict.fromkeys(range(min(facts.timed_steps, default=facts.steps), facts.steps), 0.0)
    for fetch in fetches:
        if fetch.step in totals:
            totals[fetch.step] += fetch.waited_s
    return mean(sorted(totals.values())[:-1] or [0.0])  # the longest may be the recorder's doing


def _statement_of(run: Run, fetch: Event) -> object:
    """The line that asked for a batch: the first one outside torch above the loader's own frames."""
    for child in fetch.children[-1:]:
        frames = run.site_of(child).frames
        inside = [index for index, frame in enumerate(frames) if _is_in_loader(frame)]
        return Site(frames[inside[0] :]).statement if inside else None
    return None


def _traced_wait(run: Run, events: list[Event]) -> Wait:
    has_workers = _has_workers(events[0])
    durations = sorted(event.duration for event in events)
    # The longest wait for workers may be their start.
    steady = durations[:-1] if has_workers else durations
    fetches = len(events) / run.step_count
    return Wait(
        site=events[0].site,
        events=events,
        loader=None,
        has_workers=has_workers,
        waited_s=mean(steady or [0]) * fetches / 1e9,
        step_s=run.step_time_s,
        fetches=fetches,
        rows=_rows_looked_up(events[0]),
    )


def _rows_looked_up(fetch: Event) -> int | None:
    children = fetch.children
    selects = [child for child in children if child.name in _ROW_OPS]
    stacks = sum(child.name == "aten::stack" for child in children)
    if not stacks or len(selects) < _FEWEST_ROWS * stacks or len(selects) < 0.8 * len(children):
        return None
    is_dense = sum(child.duration for child in children) >= _LEAST_OP_SHARE * fetch.duration
    return len(selects) // stacks if is_dense else None
