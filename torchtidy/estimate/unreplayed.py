"""A cause's saving without running anything: its pattern's model, or else what its work costs."""

from torchtidy.costs.timeline import removing, saving_s
from torchtidy.costs.work import Work
from torchtidy.rules.causes import Cause, Estimate


def unreplayed(cause: Cause) -> Estimate:
    stated = [match.bound_s if match.modelled_s is None else match.modelled_s for match in cause.matches]
    rest = [match for match, seconds in zip(cause.matches, stated, strict=True) if seconds is None]
    saving = sum(seconds for seconds in stated if seconds is not None)
    if rest:
        saving += shortening_s(cause.work if len(rest) == len(stated) else Work.of(cause.run, rest))
    modelled = all(match.modelled_s is not None for match in cause.matches)
    return Estimate(
        saving_s=saving,
        estimate="modelled" if modelled else "upper-bound",
        basis=cause.lead.basis,
        pass_note=cause.lead.unreachable,
    )


def shortening_s(work: Work, share: float = 1.0) -> float:
    """By how much a step shortens when this share of the work goes away."""
    run = work.run
    if not len(run.trace.device):
        return work.cost_s * share
    return saving_s(run, removing(run, work.rows, host=share, device=share))
