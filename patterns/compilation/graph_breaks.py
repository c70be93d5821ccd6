import os
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torchtidy.costs.timeline import critical_s
from torchtidy.graph.ops import Graph
from torchtidy.model.facts import SeenGraphBreak
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import caveats
from torchtidy.rules.negligible import is_negligible
from torchtidy.rules.pattern import Pattern
from torchtidy.source.places import Frame, Site
from torchtidy.trace.columns import Mask

_REGION = re.compile(r"^Torch-Compiled Region(?:: (\d+))?")
_ENTERING = ("TorchDynamo Cache Lookup", "Pregraph bytecode")
_READS = {"is_nonzero": "Data-dependent branch", "item": "Tensor.item"}
_DYNAMO_ENTRY = "torch/_dynamo/eval_frame.py"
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
        regions = host.matching(_REGION)
        if regions.sum() < _FEWEST_BREAKS * run.step_count:
            return
        breaks = _breaks_in_this_run(run)
        # Code resumes after a break from within the region before it. Blocks compiled one by one do not nest.
        outermost = host.outermost(regions)
        extra = (regions & ~outermost) | _called_by_abandoned_code(run, breaks)
        cuts = int(extra.sum()) / run.step_count
        if cuts < _FEWEST_BREAKS:
            return
        cut_up = outermost & host.containing(extra)
        pieces = regions & host.within(cut_up)
        working = (host.parent >= 0) & pieces[host.parent] & ~host.named(*_ENTERING)
        entering_ns = (
            (host.duration[pieces].sum() - host.duration[working].sum()) * extra.sum() / pieces.sum()
        )
        share = float(entering_ns / max(host.duration[cut_up].sum(), 1))
        saving_s = critical_s(run, run.trace.events(cut_up), host=share, device=0.0)
        if not is_negligible(run, saving_s):
            yield Match(
                message=f"Graph breaks cut compiled code into {pieces.sum() / run.step_count:.0f} regions.",
                fix=_fix(breaks),
                events=run.trace.events(cut_up),
                site=breaks[0].site if breaks else None,
                count=cuts,
                evidence="proven" if breaks else "likely",
                modelled_s=saving_s,
                basis="checking guards and entering the extra regions; fusion across the breaks comes on top",
            ).with_caveats(caveats.of_compiling(run))


def _breaks_in_this_run(run: Run) -> list[SeenGraphBreak]:
    """Dynamo remembers every break of the process. Keep those in functions that the step was in."""
    if run.facts is None or run.graph is None:
        return []
    numbers = {int(found[1]) for name in run.trace.host.names if (found := _REGION.match(name)) and found[1]}
    compiled = [function for number, function in run.facts.compiled_functions.items() if number in numbers]
    stacks = {op.site.frames for op in run.graph.ops}
    ran = {_function(frame) for frames in (*stacks, compiled) for frame in frames}
    # A caller of the compiled code is not abandoned now, even if Dynamo once gave it up.
    followed = {_function(frame) for frames in stacks for frame in _under_dynamo(frames)}
    by_line: dict[object, SeenGraphBreak] = {}
    for cause in run.facts.graph_breaks:
        statement = cause.site.statement
        if statement is None or _function(cause.site.frames[-1]) not in (followed if cause.abandons else ran):
            continue
        if cause.abandons or statement[:2] not in by_line:
            by_line[statement[:2]] = cause
    located = [cause if cause.site.exact else _located(cause, run.graph) for cause in by_line.values()]
    return sorted(located, key=lambda cause: not cause.site.exact)


def _under_dynamo(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    entries = [at for at, frame in enumerate(frames) if frame.file.replace("\\", "/").endswith(_DYNAMO_ENTRY)]
    return frames[: max(entries, default=0)]


def _located(cause: SeenGraphBreak, graph: Graph) -> SeenGraphBreak:
    """Where Dynamo names only the function that it gave up, a tensor read in it is the likely reason."""
    function = cause.site.frames[-1]
    for op in graph.named(*_READS):
        if op.site.statement and _function(op.site.statement) == _function(function):
            return replace(cause, site=Site((op.site.statement, function)), reason=_READS[op.name])
    return cause


def _called_by_abandoned_code(run: Run, breaks: list[SeenGraphBreak]) -> Mask:
    """At a break in a loop, Dynamo gives the function up, and compiles each thing that it calls."""
    abandoned = {_function(cause.site.frames[-1]) for cause in breaks if cause.abandons}
    called = np.zeros(len(run.trace.host), np.bool_)
    for op in run.dataflow().ops if abandoned else ():
        if _REGION.match(op.name) and not abandoned.isdisjoint(map(_function, op.site.frames)):
            called[list(op.events)] = True
    return called


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, _original_name(frame.function)


def _original_name(function: str) -> str:
    return re.sub(r"^(?:torch_dynamo_resume_in_)+|(?:_at_\d+)+$", "", function)


def _fix(breaks: list[SeenGraphBreak]) -> str:
    lines = []
    for cause in breaks[:_MOST_LISTED]:
        statement = cause.site.statement
        assert statement is not None
        remedies = (remedy for sign, remedy in _REMEDIES if re.search(sign, cause.reason))
        unknown = "untraceable: " + cause.reason.strip().split("\n")[0] if cause.reason else "not compiled"
        lines.append(f"# {os.path.basename(statement.file)}:{statement.line} is {next(remedies, unknown)}.")
    return "\n".join(
        [*lines, "compiled = torch.compile(model, fullgraph=True)  # raises at any break that remains"]
    )
