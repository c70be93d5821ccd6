import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from torchtidy.costs.timeline import critical_s
from torchtidy.costs.work import Work
from torchtidy.graph.gradients import parameter_ids
from torchtidy.graph.ops import Op
from torchtidy.graph.regions import HALF_PRECISION
from torchtidy.measure.trial import CannotReplay, Trial
from torchtidy.model.facts import Optimizer
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.negligible import is_negligible
from torchtidy.rules.pattern import Pattern
from torchtidy.trace.trace import Event

from .edits import set_option, where_made

_STEP = re.compile(r"^Optimizer\.step#(.+)\.step$")
_ARITHMETIC = re.compile(
    r"^aten::(?:add|sub|mul|div|addcmul|addcdiv|lerp|sqrt|rsqrt|pow|neg|sign|abs|maximum|clamp\w*|reciprocal)_?$"
)
_MULTI_TENSOR = re.compile(r"^aten::_(?:foreach|fused)_")
_MATRIX_WORK = re.compile(r"^aten::(?:\w*mm|matmul|dot|tensordot|einsum|linalg_(?!(?:vector_)?norm)\w+)$")
# For a saved trace, which gives only the class's name.
_HAVE_FUSED = frozenset({"Adam", "AdamW", "SGD"})
_HAVE_FOREACH = frozenset(
    {"ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"}
)
_HALF_TYPES = frozenset({"c10::Half", "c10::BFloat16"})
_FEWEST_PARAMETERS = 4
_HOST_SHARE_SAVED = 0.8  # gathering the lists of tensors remains
# On a CPU, foreach ops loop in C++. That saves a call for each op, and keeps every temporary alive at once.
_CALL_S = 0.8e-6
_MOST_ELEMENTS_FOR_FOREACH = 2**14  # in an average parameter


@dataclass
class _Update:
    """One call of `step`, after its closure if it has one."""

    span: Event
    name: str
    events: list[Event]
    first_op: Event
    on_device: bool
    parameters: int
    ops: int
    is_looping: bool  # false where it calls foreach or fused ops


class SingleTensorOptimizer(Pattern):
    """The optimizer updates one parameter at a time, with several ops for each.

    ## Why it is slow

    Adam takes about eight ops per parameter. On a GPU each is a kernel launch that outlasts its kernel. On a
    CPU each is another pass over the memory, and some allocate a temporary as large as the parameter.

    ## Example

    ```python
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ```

    ## Fix

    ```python
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ```

    `fused=True` makes one pass, on a CPU too. Optimizers without it have `foreach=True`, which saves launches
    on a GPU. On a CPU it is advised only for small parameters, and if it measures faster. An optimizer of
    your own can call the `torch._foreach_*` ops. Loading an optimizer's `state_dict` restores the old setting
    with it.
    """

    slug = "single-tensor-optimizer"
    title = "Optimizer steps one tensor at a time"
    pytorch_name = "Optimizer Single Tensor Pattern"
    safety = "close"

    def check(self, run: Run) -> Iterator[Match]:
        groups: dict[tuple[object, ...], list[_Update]] = defaultdict(list)
        owners: dict[tuple[object, ...], Optimizer | None] = {}
        for span in run.trace.matching(_STEP):
            update = _read_update(run, span)
            if update is not None and (update.is_looping or run.facts is not None):
                owner = _owner(run, update)
                key: tuple[object, ...] = (update.name, id(owner), run.site_of(update.first_op).statement)
                groups[key].append(update)
                owners[key] = owner
        for key, updates in groups.items():
            option = _option(updates[-1], owners[key], run)
            if option is not None:
                match = _match(run, updates, owners[key], option)
                if not is_negligible(run, match.modelled_s or match.bound_s or 0.0):
                    yield match


def _read_update(run: Run, span: Event) -> _Update | None:
    host = run.trace.host
    beneath = np.arange(span.row + 1, host.stop[span.row])
    rows = beneath[host.parent[beneath] == span.row]
    node_ends = run.shared(_backward_ends)
    closure_ends = node_ends[node_ends.searchsorted(span.start, "right") : node_ends.searchsorted(span.end)]
    if len(closure_ends):
        rows = rows[host.start[rows] >= closure_ends[-1]]
    on_device = bool(run.shared(_launchers)[span.row])
    working = rows[run.shared(_launchers)[rows]] if on_device else rows
    names = Counter({host.names[name]: count for name, count in Counter(host.name[working].tolist()).items()})
    arithmetic = [count for name, count in names.items() if _ARITHMETIC.match(name)]
    multi_tensor = sum(count for name, count in names.items() if _MULTI_TENSOR.match(name))
    is_looping = sum(arithmetic) > multi_tensor
    if not (arithmetic or multi_tensor) or any(map(_MATRIX_WORK.match, names)):
        return None
    # Some ops run twice or three times for each parameter.
    parameters = min((count for count in arithmetic if count * 4 > max(arithmetic)), default=0)
    return _Update(
        span=span,
        name=_STEP.sub(r"\1", span.name),
        events=run.trace.events(rows) if len(closure_ends) else [span],
        first_op=run.trace.event(working[-1]),
        on_device=on_device,
        parameters=parameters,
        ops=sum(arithmetic),
        is_looping=is_looping,
    )


def _backward_ends(run: Run) -> np.ndarray:
    return np.sort(run.trace.host.end[run.trace.host.is_backward_node])


def _launchers(run: Run) -> np.ndarray:
    launches = np.zeros(len(run.trace.host), np.bool_)
    launches[run.trace.device.launch[run.trace.device.launch >= 0]] = True
    return run.trace.host.containing(launches)


def _recorded_ops(run: Run, update: _Update) -> list[Op]:
    events = update.span.children if update.events == [update.span] else update.events
    return [op for op in dict.fromkeys(map(run.op_of, events)) if op is not None]


def _owner(run: Run, update: _Update) -> Optimizer | None:
    if run.facts is None:
        return None
    named = [optimizer for optimizer in run.facts.optimizers if optimizer.name == update.name]
    if len(named) > 1 and run.graph is not None:
        touched = parameter_ids(run.graph, _recorded_ops(run, update))
        named = [each for each in named if any(p.object_id in touched for p in each.parameters)]
    return named[-1] if named else None


def _option(update: _Update, owner: Optimizer | None, run: Run) -> str | None:
    """The setting that helps here: "fused", "foreach", or "" where the optimizer's own code must change."""
    if owner is None:
        if not update.is_looping or update.parameters < _FEWEST_PARAMETERS:
            return None
        if update.name in _HAVE_FUSED:
            return "fused"
        return ("foreach" if update.name in _HAVE_FOREACH else "") if update.on_device else None

    trained = [parameter for parameter in owner.parameters if parameter.requires_grad]
    settings = [group.settings for group in owner.groups]
    if len(trained) < 2 or any(each.get("fused") or each.get("differentiable") for each in settings):
        return None
    on_cpu = trained[0].device == "cpu"
    fusable = all(parameter.is_plain and "float" in parameter.dtype for parameter in trained)
    has_kernel = owner.stock in _HAVE_FUSED or (owner.stock == "Adagrad" and on_cpu)
    if has_kernel and fusable and (update.is_looping or on_cpu) and not _has_sparse_work(update):
        return "fused"
    if not update.is_looping or len(trained) < _FEWEST_PARAMETERS or _has_sparse_work(update):
        return None
    if not owner.stock and "foreach" not in owner.options:
        return ""
    are_small = sum(prod(parameter.shape) for parameter in trained) <= _MOST_ELEMENTS_FOR_FOREACH * len(
        trained
    )
    return "foreach" if "foreach" in owner.options and (are_small or not on_cpu) else None


def _has_sparse_work(update: _Update) -> bool:
    return any("sparse" in event.name or "_indices" in event.name for event in update.span.descendants())


def _match(run: Run, updates: list[_Update], owner: Optimizer | None, option: str) -> Match:
    last = updates[-1]
    events = [event for update in updates for event in update.events]
    count = sum(parameter.requires_grad for parameter in owner.parameters) if owner else None
    subject = f"its {count} parameters" if count else "its parameters"
    if last.is_looping:
        how = f"one at a time, in {last.ops:,} {'kernels' if last.on_device else 'ops'}"
    else:
        how = "with foreach ops, which on a CPU still make a pass over each tensor for each op"
    match = Match(
        message=f"`{last.name}` updates {subject} {how}.{where_made(run, owner) if option else ''}",
        fix=_fix(last, owner, option),
        events=events,
        edit=partial(set_option, run, owner, option) if owner and option else None,
        site=run.site_of(last.first_op),
        count=len(updates) / run.step_count,
        evidence="proven" if owner else "likely",
    )
    is_half = (
        any(p.dtype in HALF_PRECISION for p in owner.parameters)
        if owner
        else _HALF_TYPES & set(last.first_op.dtypes)
    )
    match.with_caveats(
        "One pass rounds half-precision weights differently." if is_half and option == "fused" else None
    )
    if owner is not None and option and owner.stock:
        match.trial = partial(_setting_trial, owner, option, _recorded_ops(run, last))
    elif owner is not None and not option:
        match.trial = partial(_foreach_trial, _recorded_ops(run, last))

    passes = max(last.ops / max(last.parameters, 1), 1) if last.is_looping else 4
    if last.on_device:
        device_share = 1 - 1 / passes if option == "fused" else 0.0
        match.modelled_s = critical_s(run, events, host=_HOST_SHARE_SAVED, device=device_share)
        match.basis = "the launches that the device waits for" + (
            ", and all passes but one" * bool(device_share)
        )
    elif option == "fused" and passes > 1:
        match.bound_s = Work.of(run, [match]).cost_s * (1 - 1 / passes)
        match.basis = "all passes over the parameters but one"
    else:
        match.modelled_s = sum(update.ops for update in updates) / run.step_count * _CALL_S
        match.basis = "a call from Python for each of the optimizer's ops"
    return match


def _fix(update: _Update, owner: Optimizer | None, option: str) -> str:
    if not option:
        return (
            f"# In {update.name}.step, gather the tensors in lists, and call each op once for all of them:\n"
            "torch._foreach_mul_(averages, beta)\n"
            "torch._foreach_add_(averages, grads, alpha=1 - beta)\n"
            "torch._foreach_add_(params, averages, alpha=-lr)"
        )
    is_stock = owner is None or owner.stock == owner.name
    line = f"optimizer = {'torch.optim.' * is_stock}{update.name}(params, ..., {option}=True)"
    if option == "fused" and owner and any(group.settings.get("foreach") for group in owner.groups):
        return line + "  # in place of foreach=True"
    return line


def _setting_trial(described: Optimizer, option: str, ops: list[Op], run: Run, match: Match) -> Trial:
    from .replica import replica

    updated = parameter_ids(run.dataflow(), ops)
    changes = {"foreach": None, "fused": None, option: True}
    before, after = (replica(described, run.dataflow(), updated, settings=each) for each in ({}, changes))
    parameters = [parameter for group in before.param_groups for parameter in group["params"]]
    return Trial(
        before=before.step,
        after=after.step,
        device=str(parameters[0].device),
        basis=f"{described.stock} over {len(parameters)} parameters of the recorded shapes, {option} or not",
        per_step=match.count or 1,
    )


def _foreach_trial(ops: list[Op], run: Run, match: Match) -> Trial:
    from .foreach_rewrite import as_foreach, as_recorded

    if not ops:
        raise CannotReplay("the recorded step did not step this optimizer")
    return Trial(
        before=as_recorded(ops, run.dataflow()),
        after=as_foreach(ops),
        device=next(value.device for op in ops for value in op.inputs if value.ndim),
        basis=f"{len(ops):,} ops on one tensor each, against their foreach forms",
        per_step=match.count or 1,
    )
