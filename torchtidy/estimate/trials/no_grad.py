"""Forward ops with autograd on, against under `no_grad`."""

from torchtidy.analysis.pattern import Match
from torchtidy.analysis.run import Run
from torchtidy.estimate.subgraph import Subgraph
from torchtidy.estimate.trial import Trial


def build(run: Run, match: Match) -> Trial:
    subgraph = Subgraph(match.ops, run.dataflow())
    return Trial(
        before=subgraph.callable(),
        after=subgraph.callable(gradients=False),
        device=match.ops[0].output.device,
        basis=f"{len(match.ops):,} ops at the recorded shapes, with autograd and without",
    )
