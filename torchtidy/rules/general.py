"""What the general rules share. They question costly lines, and leave to a specific rule what it names."""

from collections.abc import Collection, Iterable, Sequence

from torchtidy.graph.ops import Graph, Op
from torchtidy.model.run import Run
from torchtidy.rules.rule import Found, Rule
from torchtidy.source.places import Site

_LEAST_SHARE = 0.03


class GeneralRule(Rule[Found]):
    """Its `find` also sees the ops that run in backward hooks."""

    residual = 10  # after the specific patterns

    def find_in_run(self, run: Run) -> Iterable[Found]:
        return (found for graph in recorded_graphs(run) for found in self.find(graph))


def recorded_graphs(run: Run) -> list[Graph]:
    return [graph for graph in (run.dataflow(), run.dataflow().in_hooks) if graph is not None]


def is_costly(run: Run, seconds: float) -> bool:
    return seconds >= _LEAST_SHARE * run.step_time_s


def matched_ops(run: Run, slugs: Collection[str] | None = None) -> set[Op]:
    """The ops that the patterns run so far have matched, or those with these slugs."""
    found = (matches for slug, matches in run.matches.items() if slugs is None or slug in slugs)
    return {op for matches in found for match in matches for op in match.ops}


def model_call(site: Site) -> Site:
    """The user's line that calls the outermost module around a site."""
    depth = max((at + 1 for at, frame in enumerate(site.frames) if frame.function == "forward"), default=0)
    outside = Site(site.frames[depth:])
    return Site(outside.frames[outside.frames.index(outside.user) :]) if outside.user else site


def op_names(ops: Sequence[Op], most: int = 4) -> str:
    names = list(dict.fromkeys(f"`{op.name}`" for op in ops))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
