"""From a script that has ended to its report, with those of the ranks that it started."""

from torchtidy.capture.rank import Rank
from torchtidy.capture.results import run_of
from torchtidy.capture.script import Script
from torchtidy.pipeline.followed import Followed
from torchtidy.pipeline.live import report_of
from torchtidy.report.report import Report
from torchtidy.rules.budget import Budget


def script_report(
    script: Script, code: int, followed: Followed, budget: Budget
) -> tuple[Report, Rank | None]:
    """Also the rank whose name the outputs take, where other processes write theirs."""
    assert script.session is not None
    rank, orders = script.session.rank, followed.orders
    run = run_of(script.session, script.name)
    run.warnings += script.warnings(code, has_ops=bool(run.graph and run.graph.ops))
    # A failed rank must end soon, since the others may be waiting for it.
    benchmark = orders.benchmark and not (code and rank) and not (followed.has_ranks and not rank)
    own = report_of(run, orders.settings, rank, benchmark=benchmark, budget=budget)
    job = followed.merged(own if rank else None, wait=not (code or budget.was_interrupted))
    if job is None:
        return own, rank
    job.source = script.name
    job.warnings += [] if rank else script.warnings(code, has_ops=True)
    return Report(job), rank if rank and rank.number else None
