from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchtidy.costs import device
from torchtidy.costs.timeline import Change, removing, saving_s
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.safety import SAFEST_FIRST, Safety
from torchtidy.source.places import Site
from torchtidy.source.statements import place_of
from torchtidy.trace import vocabulary
from torchtidy.trace.columns import RUNTIME, Column, Mask
from torchtidy.trace.intervals import Intervals
from torchtidy.trace.kernels import mask_of

# Finding a line is slow, so only the costliest syncs get their own. The rest join the first of their kind.
_MOST_LOCATED = 200
# Every `.to(device)` ends in a sync. Like an explicit one, it matters only with a queue to wait for.
_REAL_WAIT_NS = 100_000
_MOST_KINDS_NAMED = 3


class _Kind(NamedTuple):
    what: str
    fix: str
    safety: Safety = "exact"


_SCALER = _Kind(
    "`GradScaler.step` reading its overflow flag",
    "optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # a fused one reads it on the device",
    "close",
)
_BRANCH = _Kind(
    "an `if` on a device tensor",
    "x = torch.where(condition, a, b)  # choose on the device\n"
    "failed = failed | x.isnan().any()  # or gather a check there, and read it every 100 steps",
    "changes-training",  # both branches then run, with their random draws and their NaN gradients
)
_ITEM = _Kind(
    "`.item()`",
    "total += loss.detach()  # stays on the device\nif step % 100 == 0:\n    print(total.item())",
    "close",  # Python added in float64
)
_MASK = _Kind(
    "indexing with a boolean mask",
    "total = torch.where(mask, x, 0).sum()  # for x[mask].sum()\n"
    "x = torch.where(mask, y, x)  # for x[mask] = y[mask]",
    "close",
)
_SIZE = _Kind(
    "a result whose size depends on the data (`nonzero`, `unique`)",
    "# Keep a fixed shape and mask it, or say the size, or do this on the CPU before the copy.\n"
    "indices = torch.nonzero_static(mask, size=limit)\n"
    "repeated = x.repeat_interleave(counts, output_size=total)",
    "changes-training",  # a fixed size pads or cuts
)
_DOWNLOAD = _Kind(
    "a blocking copy to the host (`.cpu()`, `.tolist()`)",
    "results.append(output.detach())  # keep them on the device\n"
    "results = torch.cat(results).cpu()  # and copy once, after the loop",
)
_UPLOAD = _Kind(
    "a blocking copy to the device",
    "x = x.to(device, non_blocking=True)  # and create constants once, outside the loop",
)
_EXPLICIT = _Kind(
    "an explicit `synchronize()`",
    "# Delete it: kernels on a stream run in order. To time them, use events.\n"
    "start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)",
)
_INSIDE_OP = _Kind(
    "a check inside an op",
    "# Move it out of the step, or use a form that does not check.\n"
    "factor, info = torch.linalg.cholesky_ex(matrix)",
)
_UNORDERED = (
    "Keep a wait before pinned memory is read or filled again, and between streams that share tensors."
)
_WAIT_MOVES = (
    "\n# Give every .to(device) non_blocking=True, and drop any synchronize(), or the wait only moves there."
)


class HostSync(Pattern):
    """The host waits for the device, which then has nothing to do until the host has caught up.

    ## Why it is slow

    The host normally runs ahead, so that the device always has kernels queued. Reading a value empties that
    queue: `.item()`, `.cpu()`, `if tensor`, `nonzero`, a boolean mask, or an explicit `synchronize()`. The
    device then stands idle until the next kernels are launched.

    The wait itself is no loss, since the device is working. The saving is the idle time that follows it, and
    no more than the host could have got ahead.

    ## Example

    ```python
    for batch in loader:
        loss = train_step(batch)
        total += loss.item()
    ```

    ## Fix

    Keep the value on the device, and read it rarely.

    ```python
    for batch in loader:
        total += train_step(batch).detach()
    print(total.item())
    ```
    """

    slug = "host-sync"
    title = "Host waits for the device"
    residual = 2

    def check(self, run: Run) -> Iterator[Match]:
        if not device.uses_device(run):
            return
        timeline, host = run.timeline, run.trace.host
        calls = _sync_calls(run)
        if not calls.any():
            return
        explained = device.explained(run)
        # A copy may wait twice, in its own call and in a sync. Its op counts or, lacking ops, that call.
        in_op = host.within(vocabulary.aten_ops(host))
        rows = np.flatnonzero(host.outermost(in_op | calls) & host.containing(calls & ~explained))
        kinds = _kinds(run, rows)
        waited_ns = timeline.busy.between(host.start[rows], host.end[rows])
        keep = np.array([kind not in (_UPLOAD, _EXPLICIT) for kind in kinds], np.bool_)
        keep |= waited_ns > _REAL_WAIT_NS
        spare = calls & host.within(mask_of(host, rows[~keep]))
        rows, kinds = rows[keep], [kind for kind, kept in zip(kinds, keep, strict=True) if kept]
        if not len(rows):
            return
        idle_ns = _idle_after(run, rows, timeline.idle_causes["syncs"] - device.spanned(run, explained))
        if not idle_ns.any():
            return

        owners = mask_of(host, rows)
        gone = removing(run, (calls & host.within(owners)) | (owners & timeline.transfer_ops[1]), device=0)
        most_s = idle_ns.sum() / timeline.window.total * run.step_time_s
        saving, note = _saving(run, gone, spare, explained, most_s)
        is_second = ~in_op & np.append(False, (owners & host.matching(vocabulary.MEMCPY_CALL))[:-1])
        is_second &= host.matching("Synchronize")
        places = [place for place in _by_place(run, rows, kinds, idle_ns) if idle_ns[place[1]].any()]
        for site, members in places:
            named = list(dict.fromkeys(kinds[member] for member in members))[:_MOST_KINDS_NAMED]
            yield Match(
                message=f"The host waits at {' and at '.join(kind.what for kind in named)}, "
                "and the device then runs dry.",
                fix="\n".join(kind.fix for kind in named) + note,
                safety=max((kind.safety for kind in named), key=SAFEST_FIRST.index),
                events=run.trace.events(rows[members]),
                site=site,
                count=device.per_step(run, np.count_nonzero(~is_second[rows[members]])),
                modelled_s=saving * idle_ns[members].sum() / idle_ns.sum(),
                basis="the idle time after the sync, and not the wait itself"
                + ("; the other syncs have to go too" if len(places) > 1 else ""),
            ).with_caveats(
                _UNORDERED
                if (note or {_UPLOAD, _EXPLICIT} & set(named)) and _may_rely_on_waits(run)
                else None
            )


def _may_rely_on_waits(run: Run) -> bool:
    """Kernels on one stream run in order, and so do copies of pageable memory. Nothing else does."""
    kernels = run.timeline.kernels
    own_uploads = kernels.uploads & ~run.trace.host.matching(vocabulary.LOADER).any()
    streams = np.unique(run.trace.device.stream[kernels.compute])
    return len(streams) > 1 or bool(((own_uploads | kernels.downloads) & ~kernels.pageable).any())


def _saving(run: Run, gone: Change, spare: Mask, explained: Mask, most_s: float) -> tuple[float, str]:
    """With what the fix has to add where the wait would move to `spare` syncs, which find no queue today."""
    earlier = removing(run, explained)
    alone = min(saving_s(run, gone, after=earlier), most_s)
    if not spare.any():
        return alone, ""
    together = min(saving_s(run, gone + Change(waits=np.flatnonzero(spare)), after=earlier), most_s)
    return (together, _WAIT_MOVES) if together > 1.1 * alone else (alone, "")


def _sync_calls(run: Run) -> Mask:
    timeline, host = run.timeline, run.trace.host
    calls = mask_of(host, timeline.waits.rows[timeline.waits.is_sync]) & timeline.steady_host
    if not calls.any():
        return calls
    if not run.trace.steps:
        # The profiler ends with a sync of its own.
        explicit = ~host.within(vocabulary.aten_ops(host))
        calls &= ~(explicit & (host.start >= host.start[run.trace.device.launch].max()))
    # DDP waits for its own timers, in its first ten steps and then rarely.
    calls &= ~np.append(host.named(vocabulary.DDP_FORWARD), False)[host.parent] | ~host.matching("EventSync")
    return calls & ~host.within(
        host.matching(vocabulary.COMPILATION) | host.matching(vocabulary.COLLECTIVE_CALL)
    )


def _kinds(run: Run, rows: Column) -> list[_Kind]:
    host, kernels = run.trace.host, run.timeline.kernels

    is_call: Mask = host.kind[rows] == RUNTIME

    def has(regex: str) -> Mask:
        return host.containing(host.matching(regex))[rows]

    def copies(direction: Mask) -> Mask:
        calls = kernels.calls_of(direction)
        # In a trace without ops, the sync of a copy is the call right after it.
        follows: Mask = (rows > 0) & calls[rows - 1] & (host.parent[rows - 1] == host.parent[rows])
        return host.containing(calls)[rows] | (follows & is_call)

    def last_start(regex: str) -> Column:
        starts = np.sort(np.append(-1, host.start[host.matching(regex)]))
        return starts[starts.searchsorted(host.start[rows], "right") - 1]

    reads = host.matching(r"^aten::(?:item|_local_scalar_dense)$")[rows]
    unscaled = last_start("^aten::_amp_foreach_non_finite_check")
    stepped = np.maximum(last_start(r"^Optimizer\.step#"), last_start("^aten::_amp_update_scale"))
    tests = {
        _SCALER: reads & (unscaled > stepped),
        _ITEM: reads,
        _BRANCH: host.matching(r"^aten::(?:is_nonzero|equal|allclose)$")[rows],
        _MASK: host.matching(r"^aten::(?:_?index|masked_select)")[rows] & has("^aten::nonzero"),
        _SIZE: has(r"^aten::(?:nonzero|_?unique|repeat_interleave|bincount)"),
        _UPLOAD: copies(kernels.uploads) & ~copies(kernels.downloads),
        _DOWNLOAD: host.matching(r"^aten::(?:to|_to_copy|copy_)$")[rows]
        | (is_call & (copies(kernels.downloads) | host.matching(vocabulary.MEMCPY_CALL)[rows])),
        _INSIDE_OP: vocabulary.aten_ops(host)[rows],
    }
    kinds = [*tests, _EXPLICIT]
    return [kinds[index] for index in np.select(list(tests.values()), range(len(tests)), len(tests)).tolist()]


def _idle_after(run: Run, rows: Column, blamed: Intervals) -> Column:
    """For each op, the idle time in it and in the shadows of its waits, each moment counted once."""
    host, shadows = run.trace.host, run.timeline.sync_shadows
    owner = rows.searchsorted(shadows.rows, "right") - 1
    owned = (owner >= 0) & (shadows.rows < host.stop[rows[owner]])
    owner = np.append(np.arange(len(rows)), owner[owned])
    start, end = (
        np.append(host.start[rows], shadows.start[owned]),
        np.append(host.end[rows], shadows.end[owned]),
    )
    order = np.argsort(start, kind="stable")
    until = np.maximum.accumulate(end[order])
    since = np.maximum(start[order], np.append(0, until[:-1]))
    return np.bincount(owner[order], blamed.between(since, until)).astype(np.int64)


def _by_place(run: Run, rows: Column, kinds: list[_Kind], idle_ns: Column) -> list[tuple[Site, list[int]]]:
    """Positions in `rows`, costliest first, by line or, where that is unknown, by kind."""
    places: dict[object, tuple[Site, list[int]]] = {}
    first_of_kind: dict[_Kind, object] = {}
    for rank, position in enumerate(np.argsort(-idle_ns, kind="stable").tolist()):
        kind = kinds[position]
        key = first_of_kind.get(kind)
        if key is None or rank < _MOST_LOCATED:
            site = device.site_or_annotation(run, rows[position])
            key = place_of(site) or (kind, site.module)
            places.setdefault(key, (site, []))
            first_of_kind.setdefault(kind, key)
        places[key][1].append(position)
    return list(places.values())
