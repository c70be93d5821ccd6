"""Which finding of one report is which of another, after the code has been edited."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from torchtidy.model.finding import Finding
from torchtidy.model.summary import Summary
from torchtidy.report.wording import file_name, short_path, statement

Pair = tuple[Finding, Finding]

# From the surest sign of being the same to the weakest. A false key does not apply to that finding.
_SIGNS: tuple[Callable[[Finding], Hashable], ...] = (
    lambda it: statement(it) and (statement(it), it.function, short_path(it.file or "")),
    lambda it: statement(it) and (statement(it), it.function, file_name(it.file)),
    lambda it: statement(it) and (statement(it), file_name(it.file)),  # its function was renamed
    lambda it: statement(it),  # it moved to another file
    lambda it: (it.function, short_path(it.file or ""), it.module),  # it was edited, or there is no source
    lambda it: (it.function, file_name(it.file)),
)
_SIMILAR = 0.6
_REMNANT = 0.1


def counterparts(before: Summary, after: Summary) -> list[Pair]:
    """The pairs between two reports.

    Minor findings take part, so that noise around the threshold makes nothing new or gone. One that is a mere
    remnant of its partner does not: there a slowdown really came or went.
    """
    major = {id(finding) for finding in before.findings + after.findings}

    def is_remnant(small: Finding, large: Finding) -> bool:
        return id(small) not in major and id(large) in major and small.saving_s < _REMNANT * large.saving_s

    pairs = pair_up(before.findings + before.minor, after.findings + after.minor)
    return [(old, new) for old, new in pairs if not (is_remnant(old, new) or is_remnant(new, old))]


def pair_up(before: Sequence[Finding], after: Sequence[Finding]) -> list[Pair]:
    """Each finding is in one pair at most, with one of the same pattern."""
    pairs: list[Pair] = []
    for sign in _SIGNS:
        taken = {id(finding) for pair in pairs for finding in pair}
        groups: dict[Hashable, tuple[list[Finding], list[Finding]]] = defaultdict(lambda: ([], []))
        for side, findings in enumerate((before, after)):
            for finding in findings:
                if id(finding) not in taken and (key := sign(finding)):
                    groups[finding.pattern, key][side].append(finding)
        for old, new in groups.values():
            pairs += _pair_alike(old, new)
    return pairs


def _pair_alike(before: list[Finding], after: list[Finding]) -> Iterator[Pair]:
    if len(before) == len(after):  # edits move lines, but seldom reorder them
        in_order = list(zip(sorted(before, key=_position), sorted(after, key=_position), strict=True))
        if all(map(_could_be_same, in_order)):
            yield from in_order
            return
    taken: set[int] = set()
    for pair in sorted(((old, new) for old in before for new in after), key=_distance):
        if taken.isdisjoint(map(id, pair)) and _could_be_same(pair):
            taken.update(map(id, pair))
            yield pair


def _position(finding: Finding) -> tuple[int, str]:
    return finding.line or 0, finding.message


def _shared_lines(pair: Pair) -> float:
    """The share of the surrounding source that the two have in common."""
    old, new = ({line.text.strip() for line in finding.source} - {""} for finding in pair)
    return len(old & new) / max(len(old), len(new), 1)


def _distance(pair: Pair) -> tuple[float, bool, int]:
    old, new = pair
    return -_shared_lines(pair), old.message != new.message, abs((old.line or 0) - (new.line or 0))


def _could_be_same(pair: Pair) -> bool:
    """False where the source shows other code in other surroundings."""
    old, new = map(statement, pair)
    if not old or not new or old == new:
        return True
    return _shared_lines(pair) >= _SIMILAR or SequenceMatcher(None, old, new).ratio() >= _SIMILAR
