import ast
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean

import numpy as np

from torchtidy.costs.timeline import removing, saving_s
from torchtidy.graph.gradients import is_tracked
from torchtidy.graph.ops import Op
from torchtidy.measure.trial import CannotReplay, Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.source.places import Site
from torchtidy.source.search import calls_in_user_files, nearest_before
from torchtidy.trace.columns import Mask

from .edits import stop_detecting

_SWITCHES = frozenset({"set_detect_anomaly", "detect_anomaly", "set_anomaly_enabled"})
_FRAME_FORMATTING_S = 8e-6  # what the traceback module takes for one frame
_TYPICAL_DEPTH = 12
_FRAMES_OF_A_MODULE_CALL = 2


class AnomalyMode(Pattern):
    """Autograd's anomaly detection is left on.

    ## Why it is slow

    Forward formats a Python traceback for every op that autograd records. Backward searches every gradient
    for NaNs, and on a GPU waits for the answer each time.

    ## Example

    ```python
    torch.autograd.set_detect_anomaly(True)
    ```

    ## Fix

    Turn it on only to run a failing step again. In Lightning, drop `detect_anomaly=True` from the `Trainer`.

    ```python
    torch.autograd.set_detect_anomaly(False)
    ```
    """

    slug = "anomaly-mode"
    title = "Anomaly detection left on"
    explains = ("scalar-reads", "host-sync")

    def check(self, run: Run) -> Iterator[Match]:
        host = run.trace.host
        checks = _nan_checks(run)
        tracked = list(filter(is_tracked, run.graph.ops)) if run.graph else []
        if not (checks.any() or (run.facts and run.facts.anomaly_mode and tracked)):
            return
        nodes = max(int(host.is_backward_node.sum()) / run.step_count, len(tracked))
        backward = run.facts.anomalous_backward if run.facts else None
        depth = len(backward.frames) + _TYPICAL_DEPTH // 2 if backward else _TYPICAL_DEPTH
        events = run.trace.events(checks)
        seen_at = backward or (tracked[0].site if tracked else events[0].site)
        site = _where_it_is_turned_on(seen_at) if run.facts else seen_at
        also = ", and backward checks every gradient for NaNs" if events else ""
        yield Match(
            message=f"Anomaly detection saves a traceback for each of {nodes:,.0f} autograd nodes{also}.",
            fix="torch.autograd.set_detect_anomaly(False)",
            events=events,
            site=site,
            edit=partial(stop_detecting, site) if run.facts else None,
            count=1,
            evidence="proven" if run.facts else "likely",
            trial=_trial if tracked else None,
            modelled_s=saving_s(run, removing(run, checks)) + nodes * depth * _FRAME_FORMATTING_S,
            basis="the checks in backward, and a traceback for each node",
        )


def _nan_checks(run: Run) -> Mask:
    """The engine runs `isnan`, `_is_any_true` and a read itself, after the node and not within it."""
    host = run.trace.host
    checks = np.zeros(len(host), np.bool_)
    if "aten::isnan" not in host.names:
        return checks
    after_node = (host.parent >= 0) & host.is_backward_node[host.parent]
    searches = after_node & host.named("aten::isnan")
    # A hook of the user's may look for NaNs too, but not after most nodes.
    if 2 * len(np.unique(host.parent[searches])) < host.is_backward_node.sum() / 2:
        return checks
    return searches | (after_node & host.named("aten::_is_any_true", "aten::any", "aten::item"))


def _where_it_is_turned_on(seen_at: Site) -> Site:
    switch = nearest_before(calls_in_user_files(seen_at, _turns_it_on), seen_at)
    return seen_at if switch is None else Site((switch,))


def _turns_it_on(name: str, call: ast.Call) -> bool:
    if name in _SWITCHES:
        given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")][:1]
    else:
        given = [keyword.value for keyword in call.keywords if keyword.arg == "detect_anomaly"]
        if not given:
            return False
    is_off = given and isinstance(given[0], ast.Constant) and not given[0].value
    return name == "detect_anomaly" or not is_off


def _trial(run: Run, match: Match) -> Trial:
    """The step's forward and backward with anomaly detection, and without."""
    import torch

    from torchtidy.estimate.subgraph import Subgraph

    graph = run.dataflow()
    tracked = list(filter(is_tracked, graph.ops))
    ops = [op for op in tracked if not op.opaque]
    if not ops:
        raise CannotReplay("the step is all compiled code or custom functions")
    step = Subgraph(ops, graph).callable()
    depth = _stack_depth(run, ops)

    def detecting() -> None:
        # The tracebacks cost by their length, so ours must be as long as the user's.
        had = vars(sys).get("tracebacklimit")
        sys.tracebacklimit = depth
        try:
            with torch.autograd.set_detect_anomaly(True, check_nan=bool(match.events)):
                _called_from_depth(depth, step)
        finally:
            if had is None:
                del sys.tracebacklimit
            else:
                sys.tracebacklimit = had

    return Trial(
        before=detecting,
        after=step,
        device=ops[0].output.device,
        basis=f"{len(ops):,} ops and their backward, {depth} calls deep, with anomaly detection and without",
        per_step=len(tracked) / len(ops),
    )


def _stack_depth(run: Run, ops: list[Op]) -> int:
    """Recorded sites leave out the frames that only pass a call on. The stack at `backward` is whole."""
    whole = run.facts.anomalous_backward if run.facts else None
    outer = len(whole.frames) - len(_beneath_backward(run, whole)) if whole else 0
    inner = (
        len(op.site.frames)
        + _FRAMES_OF_A_MODULE_CALL * sum(frame.function == "forward" for frame in op.site.frames)
        for op in ops
    )
    return round(mean(inner)) + outer + 1


def _beneath_backward(run: Run, whole: Site) -> tuple[object, ...]:
    """The recorded site of the call of `backward`, which nodes without a forward op are placed at."""
    nodes = (op for op in run.dataflow().ops if op.phase == "backward")
    return next((op.site.frames for op in nodes if op.site.statement == whole.statement), whole.frames)


def _called_from_depth(depth: int, function: Callable[[], object]) -> object:
    try:
        sys._getframe(depth)
    except ValueError:
        # Through a second frame, because a traceback folds one that repeats.
        return (lambda: _called_from_depth(depth, function))()
    return function()
