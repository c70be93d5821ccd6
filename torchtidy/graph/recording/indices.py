"""Restores the edge from `item` to the `select` that it indexes, which a recording shows only as a number.

Equal numbers can be chance. So an edge is drawn only where the same read and the same select, by their places
in the source, agree every time that the select runs.
"""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from torchtidy.graph.ops import Op
from torchtidy.source.places import Site

_RECENT_READS = 8

_Place = tuple[int, str, int]  # the line, the op's name, and how many of that name the line ran before it


class _Read(NamedTuple):
    op: Op
    number: int
    place: _Place
    visit: int


class Indices:
    def __init__(self) -> None:
        self._visit = 0
        self._seen: Counter[str] = Counter()
        self._recent: deque[_Read] = deque(maxlen=_RECENT_READS)
        self._selects: dict[_Place, list[tuple[Op, int, dict[_Place, _Read]]]] = defaultdict(list)

    def start_line(self) -> None:
        self._visit += 1
        self._seen.clear()

    def add_read(self, op: Op, number: object, site: Site) -> None:
        place = self._place(op, site)
        if type(number) is int:
            self._recent.append(_Read(op, number, place, self._visit))

    def add_select(self, op: Op, site: Site) -> None:
        latest = {read.place: read for read in self._recent}
        agreeing = {place: read for place, read in latest.items() if read.number == op.args["index"]}
        self._selects[self._place(op, site)].append((op, self._visit, agreeing))

    def restore(self) -> None:
        for runs in self._selects.values():
            first, visit, candidates = runs[0]
            places = [place for place in candidates if all(place in agreeing for _, _, agreeing in runs)]
            if all(op.args["index"] == first.args["index"] for op, _, _ in runs):
                # A constant index proves nothing, unless the read is on the same line.
                places = [place for place in places if candidates[place].visit == visit]
            if places:
                nearest = max(places, key=lambda place: (candidates[place].visit, place[2]))
                for op, _, agreeing in runs:
                    op.args["index"] = agreeing[nearest].op.output

    def _place(self, op: Op, site: Site) -> _Place:
        self._seen[op.name] += 1
        return id(site), op.name, self._seen[op.name]
