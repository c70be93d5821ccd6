"""Float64 ops, their backward and their optimizer, against the same in float32."""

from collections.abc import Callable

from torchtidy.estimate.subgraph import Subgraph
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from ..optimizers.setting_trial import replica


def build(run: Run, match: Match) -> Trial:
    weights = match.details
    subgraph = Subgraph(match.ops, run.dataflow())
    is_stepped = any(op.phase == "optimizer" for op in run.dataflow().ops)
    optimizers = [
        optimizer
        for optimizer in (run.facts.optimizers if run.facts and is_stepped else ())
        if optimizer.stock and any(p.object_id in weights and p.requires_grad for p in optimizer.parameters)
    ]

    def step_in(dtype: str) -> Callable[[], None]:
        parts: list[Callable[[], object]] = [subgraph.callable(dtypes={"float64": dtype})]
        parts += [replica(optimizer, run.dataflow(), weights, dtype=dtype).step for optimizer in optimizers]

        def step() -> None:
            for part in parts:
                part()

        return step

    return Trial(
        before=step_in("float64"),
        after=step_in("float32"),
        device=match.ops[-1].output.device,
        basis=f"{len(match.ops):,} ops at the recorded shapes, in float64 and in float32",
    )
