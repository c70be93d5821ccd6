"""What `optimize` tells of its work."""

from collections import Counter
from dataclasses import dataclass, field

from torchtidy.fx.rewrite import Entry


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo stopped tracing. No rewrite reaches across it."""

    reason: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@dataclass(frozen=True)
class Timing:
    """The median time of one kind of call, with its backward, as it was and as it was rewritten."""

    original_s: float
    rewritten_s: float
    calls: int

    @property
    def speedup(self) -> float:
        return self.original_s / self.rewritten_s

    @property
    def dropped(self) -> bool:
        """Whether such calls now run the original."""
        return self.speedup <= 1

    def __str__(self) -> str:
        times = f"{self.original_s * 1e3:.3g} ms to {self.rewritten_s * 1e3:.3g} ms over {self.calls} calls"
        return f"{self.speedup:.2f}x, {times}: {'dropped, so the original runs' if self.dropped else 'kept'}"


@dataclass(repr=False)
class Rewrites:
    """What `optimize` has done so far."""

    applied: list[Entry] = field(default_factory=list)
    declined: list[Entry] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    graphs: int = 0

    @property
    def speedup(self) -> float | None:
        """As measured for the first kind of call that has been timed."""
        return self.timings[0].speedup if self.timings else None

    def __repr__(self) -> str:
        lines = [f"{self.graphs} graph{'s' * (self.graphs != 1)} traced"]
        is_dropped = self.timings and all(timing.dropped for timing in self.timings)
        for title, entries in (
            ("applied, then dropped" if is_dropped else "applied", self.applied),
            ("declined", self.declined),
            ("graph breaks", self.graph_breaks),
        ):
            lines.append(f"{title}:" if entries else f"{title}: none")
            for text, count in Counter(map(str, entries)).items():
                lines.append(f"  {text}" + (f" ({count} times)" if count > 1 else ""))
        if self.applied:
            lines.append("measured:" if self.timings else "measured: nothing so far")
            lines += [f"  {timing}" for timing in self.timings]
        return "\n".join(lines)
