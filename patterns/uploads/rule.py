from collections import defaultdict
from collections.abc import Hashable, Iterator

from torchtidy.costs import device
from torchtidy.costs.timeline import critical_s
from torchtidy.graph.regions import describe
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.source.places import Site
from torchtidy.trace.trace import Event

from . import matcher as uploads
from . import trace_matcher as trace_uploads
from .matcher import Upload, find_uploads, rounds_by_device
from .trace_matcher import name_of

# What the host spends on an op that launches one kernel.
_LAUNCH_S = 10e-6
# Where a model is built or moved.
_SETTING_UP = frozenset({"_apply", "reset_parameters", "_init_weights", "init_weights"})
_OTHER_NUMBERS = "  # the device draws other random numbers than the host"


class ExtraCudaCopy(Pattern):
    """A tensor is made on the host, only to be copied to the device.

    ## Why it is slow

    The host allocates and fills the tensor, and then waits for the copy, which first waits for every kernel
    that is queued. The device then sits idle until the host has launched more. Made on the device, the same
    tensor takes one launch and no wait.

    A tensor that is filled with data from the host, or also used there, is not reported. Nor is the one-off
    initialisation of weights.

    ## Example

    ```python
    state = torch.zeros(batch, width).to(x.device)
    noise = torch.randn(x.shape).cuda()
    ```

    ## Fix

    ```python
    state = torch.zeros(batch, width, device=x.device)
    noise = torch.randn(x.shape, device=x.device)
    ```

    The device has its own generator, so a random tensor gets other numbers from the same distribution.
    `optimize` makes that change only with `allow_random=True`.
    """

    slug = "extra-cuda-copy"
    title = "Tensor made on the host, then copied"
    fix_pass = "create-on-device"
    explains = ("rebuilt-constant",)

    def check(self, run: Run) -> Iterator[Match]:
        if run.graph is not None:
            yield from (_proven(upload) for upload in find_uploads(run.graph) if _is_waste(run, upload))
        elif device.uses_device(run):
            yield from _likely(run)


def _is_waste(run: Run, upload: Upload) -> bool:
    if upload.stays_on_host or any(op.phase != "forward" or _sets_up(op.site) for op in upload.ops):
        return False
    moved = [move.output for move in upload.moves]
    # `torch.tensor(data, device=...)` fills an `empty` out of sight, moves it, and then lifts it.
    if any(user.name == "lift_fresh" for value in moved for user in value.users):
        return False
    if len(run.trace.steps) > 1:
        return any(move.events for move in upload.moves)
    return not any(value.is_parameter or value.is_buffer or value.requires_grad for value in moved)


def _sets_up(site: Site) -> bool:
    in_constructor = site.statement is not None and site.statement.function == "__init__"
    return in_constructor or any(frame.function in _SETTING_UP for frame in site.frames)


def _proven(upload: Upload) -> Match:
    factory, moved = upload.making[0], upload.moves[0].output
    is_close = any(map(rounds_by_device, upload.making))
    return Match(
        message=f"A {describe(moved)} tensor is made on the host by `{factory.name}`, "
        f"and then copied to {moved.device}.",
        fix=_fix(
            factory.name, upload.is_random, None if factory.output.dtype == moved.dtype else moved.dtype
        ),
        ops=upload.ops,
        site=factory.site,
        count=len(upload.moves),
        safety="changes-training" if upload.is_random else "close" if is_close else "exact",
        unreachable="it would change the random stream, so optimize needs allow_random=True"
        if upload.is_random
        else None,
    )


def _likely(run: Run) -> Iterator[Match]:
    by_place: dict[Hashable, list[list[Event]]] = defaultdict(list)
    for chain in trace_uploads.find_uploads(run):
        site = chain[0].site
        if not _sets_up(site) and not _sets_up(chain[-1].site):
            by_place[site.statement, chain[0].name].append(chain)
    for chains in by_place.values():
        if run.timeline.period.count > 1 and len({chain[-1].step for chain in chains}) == 1:
            continue  # it happened once
        events = [event for chain in chains for event in chain]
        stems = [name_of(event).removesuffix("_") for event in events]
        is_random = any(stem in uploads.DRAWS | uploads.REDRAWS for stem in stems)
        launches = sum(stem not in uploads.VIEWS | uploads.BLANKS for stem in stems) - len(chains)
        factory = name_of(chains[0][0])
        yield Match(
            message=f"A tensor is made on the host by `{factory}`, and then copied to the device.",
            fix=_fix(factory, is_random),
            events=events,
            count=device.per_step(run, len(chains)),
            safety="changes-training" if is_random else "close" if factory in uploads.CURVES else "exact",
            modelled_s=max(critical_s(run, events) - device.per_step(run, launches) * _LAUNCH_S, 0.0),
            basis="the host neither fills the tensor nor waits for its copy, and launches a kernel instead",
        )


def _fix(factory: str, is_random: bool, dtype: str | None = None) -> str:
    call = f"x.{factory}" if factory.startswith("new_") else f"torch.{factory}"
    is_foldable = factory in uploads.BLANKS | uploads.ZEROS_AND_ONES
    typed = f", dtype=torch.{dtype}" if dtype and is_foldable else ""
    cast = f".to(torch.{dtype})" if dtype and not is_foldable else ""
    return f"{call}(..., device=device{typed}){cast}{_OTHER_NUMBERS if is_random else ''}"
