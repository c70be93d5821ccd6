import re
from collections.abc import Iterator

import numpy as np

from torchtidy.analysis.facts import GraphBreak
from torchtidy.analysis.pattern import Match, Pattern
from torchtidy.analysis.run import Run
from torchtidy.analysis.work import Work
from torchtidy.estimate.unreplayed import shortening_s

_FEWEST_BREAKS = 3  # per step
_MOST_LISTED = 4
_REMEDIES = (
    (
        r"generic_jump|[Dd]ata.dependent (?:branch|jump)",
        "a branch on a tensor: use torch.where or torch.cond",
    ),
    (r"\.item\b|tolist", "a tensor read into Python: keep it a tensor, and read it after the compiled call"),
    (r"print|logg", "printing or logging: return the value, and log it after the compiled call"),
    (r"Call to `torch\._dynamo\.graph_break", "an explicit break: delete it"),
    (r"nonzero|[Dd]ynamic shape", "a result whose size depends on the data: mask with torch.where instead"),
    (r"disable", "a function that is excluded from compiling: call it before or after the compiled one"),
)


class GraphBreaks(Pattern):
    """Graph breaks cut a compiled step into many small regions.

    ## Why it is slow

    At code that it cannot trace, `torch.compile` ends the graph, returns to Python and starts another. Each
    region checks its guards and is entered on its own, nothing is fused across the cut, and a CUDA graph
    cannot span it. The saving counts only the first of these, since a trace cannot show what would have been
    fused.

    ## Example

    ```python
    def forward(self, x):
        x = self.layer(x)
        if x.abs().max() > 10:
            x = x / 10
        return x
    ```

    ## Fix

    Keep tensors as tensors inside the compiled code, and move printing and logging out of it.
    `fullgraph=True` then raises at any break that remains.

    ```python
    def forward(self, x):
        x = self.layer(x)
        return torch.where(x.abs().max() > 10, x / 10, x)
    ```
    """

    slug = "graph-breaks"
    title = "Compiled step cut into small regions"
    safety = "close"

    def check(self, run: Run) -> Iterator[Match]:
        host = run.trace.host
        regions = host.matching(r"^Torch-Compiled Region")
        # Code resumes after a break from within the region before it. Blocks compiled one by one do not nest.
        resumed = regions & ~host.outermost(regions)
        cuts = int(resumed.sum()) / run.step_count
        if cuts < _FEWEST_BREAKS:
            return
        breaks = _breaks_in_this_run(run)
        per_step = int(regions.sum()) / run.step_count
        match = Match(
            message=f"Graph breaks cut the compiled code into {per_step:.0f} regions.",
            fix=_fix(breaks),
            events=run.trace.events(host.outermost(regions) & host.containing(resumed)),
            site=breaks[0].site if breaks else None,
            count=cuts,
            evidence="proven" if breaks else "likely",
            basis="checking guards and entering the extra regions; fusion across the breaks comes on top",
        )
        entries = (host.parent >= 0) & regions[host.parent]
        inner = entries & ~host.named("TorchDynamo Cache Lookup", "Pregraph bytecode")
        between_ns = host.duration[regions].sum() - host.duration[inner].sum()
        share = (
            between_ns / max(sum(event.duration for event in match.events), 1) * resumed.sum() / regions.sum()
        )
        rows = np.array([event.row for event in match.events])
        match.modelled_s = shortening_s(Work(run, rows), float(share))
        yield match


def _breaks_in_this_run(run: Run) -> list[GraphBreak]:
    """Dynamo remembers every break of the process. Keep those in functions that the recorded step was in."""
    if run.facts is None or run.graph is None:
        return []
    stacks = {op.site.frames for op in run.graph.ops}
    ran = {(frame.file, _original_name(frame.function)) for frames in stacks for frame in frames}
    by_line = {}
    for cause in run.facts.graph_breaks:
        statement = cause.site.statement
        if statement and any((at.file, _original_name(at.function)) in ran for at in cause.site.frames):
            by_line.setdefault(statement[:2], cause)
    return list(by_line.values())


def _original_name(function: str) -> str:
    return re.sub(r"^(?:torch_dynamo_resume_in_)+|(?:_at_\d+)+$", "", function)


def _fix(breaks: list[GraphBreak]) -> str:
    lines = []
    for cause in breaks[:_MOST_LISTED]:
        statement = cause.site.statement
        assert statement is not None
        remedies = (remedy for sign, remedy in _REMEDIES if re.search(sign, cause.reason))
        remedy = next(remedies, "untraceable: " + cause.reason.strip().split("\n")[0])
        lines.append(f"# Line {statement.line}, in {_original_name(statement.function)}, is {remedy}.")
    return "\n".join(
        [*lines, "compiled = torch.compile(model, fullgraph=True)  # raises at any break that remains"]
    )
