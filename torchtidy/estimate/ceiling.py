"""What the lines of a cause cost, which its fix cannot save more than."""

from collections import Counter, defaultdict
from itertools import islice

from torchtidy.costs.lines import site_costs
from torchtidy.model.match import Match
from torchtidy.rules.causes import Cause
from torchtidy.source.statements import loops_around, statement_of


def cost_of_lines_s(cause: Cause) -> float | None:
    """The statements of its ops, with the loop that repeats them, their backward and their Python.

    None where a fix reaches further than those: a setting, the optimizer, or idle time on a device.
    """
    run = cause.run
    if run.trace.kernel_count or any(match.events or not match.ops for match in cause.matches):
        return None
    if any(match.trial and _reads_weights(match) for match in cause.matches):
        return None
    repeats = Counter(op.site for match in cause.matches for op in match.ops)
    lines: dict[str, set[int]] = defaultdict(set)
    for site, count in repeats.items():
        if (statement := statement_of(site)) is None:
            return None
        lines[statement.source.name].update(statement.lines)
        for frame, loop in islice(loops_around(site), count > 1):
            first = getattr(loop, "lineno", frame.line)
            lines[frame.file].update(range(first, getattr(loop, "end_lineno", first) + 1))
    costs = run.shared(site_costs).items()
    return sum(
        cost.time_s
        for site, cost in costs
        if any(frame.line in lines.get(frame.file, ()) for frame in site.frames)
    )


def _reads_weights(match: Match) -> bool:
    return any(value.is_parameter and value.requires_grad for op in match.ops for value in op.inputs)
