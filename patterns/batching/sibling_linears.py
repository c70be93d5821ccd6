from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from torchtidy.graph.ops import Graph
from torchtidy.graph.regions import describe
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import Case, Rule, Trial

from ..advice import advise
from .cases import linear_cases
from .columns import Shared
from .lanes.cost import lane_cost
from .lanes.search import Lanes
from .repeated_work import (
    BASIS,
    SYMPTOMS,
    graph_break,
    match_of,
    worth_batching,
)
from .uneven_linears import UnevenLinears, even_linears, find_uneven_linears

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

_SKETCH = """\
# x has the layers in its first dim. Run what follows them on the whole of y.
weights = torch.stack([layer.weight for layer in layers])
y = torch.einsum("n...i,noi->n...o", x, weights)  # and add the biases"""
_STORE = """
# For the whole saving, join the weights once, in __init__, and keep them as one nn.Parameter.
# So too any biases. Old checkpoints then need the same joining."""


class SiblingLinears(Rule[Lanes | UnevenLinears]):
    """Many small linear layers run side by side, where one product would do.

    ## Why it is slow

    A small linear costs more to call than to compute. Each one adds several ops to forward and backward, and
    its own tensors to every optimizer step. Layers that feed one another, and a few large ones such as query,
    key and value, are not reported.

    ## Example

    ```python
    y = torch.stack([layer(series) for layer, series in zip(self.layers, x)])
    ```

    ## Fix

    Keep the weights stacked in one parameter. That changes the `state_dict`, and a head that a step leaves
    unused gets zeros for its gradient in place of `None`. `optimize` changes neither, and gains less.

    ```python
    y = torch.baddbmm(self.biases[:, None], x, self.weights.mT)
    ```

    Layers on one input, of any widths, become one `nn.Linear` whose result is split.
    """

    slug = "sibling-linears"
    title = "Many small linears that could be one"
    safety = "close"
    fix_pass = "batch-linears"
    explains = (*SYMPTOMS, "for-loop-indexing", "per-chunk-ops")
    pass_order = 60

    def find(self, graph: Graph) -> list[Lanes | UnevenLinears]:
        return [*graph.shared(find_uneven_linears), *even_linears(graph)]

    def find_in_run(self, run: Run) -> Iterator[Lanes | UnevenLinears]:
        for group in run.dataflow().shared(find_uneven_linears):
            if not group.cost.objection and all(weight.is_parameter for weight in group.parameters[0]):
                yield group
        for lanes in worth_batching(run.dataflow(), "linears"):
            if any(all(value.is_parameter for value in each.items) for each in lanes.stacks):
                yield lanes

    def describe(self, found: Lanes | UnevenLinears, run: Run) -> Match:
        graph = run.dataflow()
        match = _even(found) if isinstance(found, Lanes) else _uneven(found, graph)
        advise(match, graph, partial(self.rewrite, found), usual=self.safety)
        match.fix += _STORE
        match.trial = _trial
        return match

    def rewrite(self, found: Lanes | UnevenLinears, editor: Editor) -> None:
        """Runs sibling linear layers as one product, with their weights stacked on each call.

        ## Rewrites

        - Linears on one input become one wide linear, whatever their widths, and linears on inputs of one
          shape become one `baddbmm`. At one width, `x @ weight`, `addmm` and `einsum` count as linears too.
        - What the siblings do alike before and after is batched with them, so many small MLPs or attention
          heads become one.
        - The parameters stay where they are. A head whose result goes unused keeps its `None` gradient.

        Stacking the weights once, in the module, gains more: it saves the copy, and autograd and the
        optimizer have fewer tensors to go through.

        ## Declines

        - The layers are large enough to hide their overhead, as the query, key and value of a transformer
          are. Close calls are timed.
        - A weight or an input changes in place between the first layer and the last.
        - The siblings draw random numbers, unless `allow_random=True`, or run under autocast.
        - Results are returned apart and share no earlier work, so that each may get a `backward` of its own.
        - They have several results that are used one by one, so that an unused head could not be told.
        """
        from .emit.apply import batch_lanes
        from .emit.widen import widen

        if isinstance(found, Lanes):
            batch_lanes(found, editor)
        else:
            widen(found, editor)

    def cases(self) -> list[Case]:
        return linear_cases()


def _trial(run: Run, match: Match) -> Trial | None:
    from .trials import stored_weights_trial

    return stored_weights_trial(run, match)


def _even(lanes: Lanes) -> Match:
    pack = min(lanes.linears, key=lambda pack: pack.ops[0].index)
    assert pack.layer is not None
    source, weights = pack.layer
    inputs = "one input" if isinstance(source.form, Shared) else "inputs of one shape"
    return match_of(
        [lanes],
        message=f"{len(pack.ops):,} linears with {describe(weights.first)} weights run one by one, "
        f"on {inputs}.",
        fix=_SKETCH,
        site=pack.ops[0].site,
        count=sum(len(each.ops) for each in lanes.linears),
        modelled_s=lane_cost(lanes).overhead_s,
    )


def _uneven(group: UnevenLinears, graph: Graph) -> Match:
    widths = group.widths
    return Match(
        message=f"{len(widths):,} linears with {min(widths)} to {max(widths)} outputs run one by one, "
        "on one input.",
        fix="results = F.linear(x, torch.cat(weights), torch.cat(biases)).split(widths, -1)",
        ops=group.ops,
        site=group.linears[0].site,
        count=len(widths),
        modelled_s=group.cost.overhead_s,
        basis=BASIS,
        unreachable=graph_break(group.ops, graph),
    )
