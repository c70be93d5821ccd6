from collections.abc import Iterator

from torchtidy.graph.ops import Graph
from torchtidy.graph.regions import describe
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .columns import Shared
from .lanes.cost import lane_cost
from .repeated_work import (
    BASIS,
    SYMPTOMS,
    HandEdit,
    fix_for,
    graph_break,
    match_of,
    worth_batching,
)
from .uneven_linears import UnevenLinears, find_uneven_linears

_STORE = """\
# In __init__, keep one parameter for all the layers. Old checkpoints need the same stacking.
weights = nn.Parameter(torch.stack([layer.weight.detach() for layer in layers]))
"""
_STORE_BIASES = "biases = nn.Parameter(torch.stack([layer.bias.detach() for layer in layers]))\n"
_FORWARD = """\
# x has the layers in its first dim. Run what follows them on the whole of y.
y = torch.einsum("n...i,noi->n...o", x, weights)  # and add the biases"""


class SiblingLinears(Pattern):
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

    def check(self, run: Run) -> Iterator[Match]:
        graph = run.dataflow()
        for group in graph.shared(find_uneven_linears):
            if not group.cost.objection and all(weight.is_parameter for weight in group.parameters[0]):
                yield _uneven(group, graph)
        for lanes in worth_batching(graph, "linears"):
            pack = min(lanes.linears, key=lambda pack: pack.ops[0].index)
            first = pack.ops[0]
            assert pack.layer is not None
            source, weights = pack.layer
            stacked = [each.items for each in lanes.stacks if all(value.is_parameter for value in each.items)]
            if not stacked:
                continue
            inputs = "one input" if isinstance(source.form, Shared) else "inputs of one shape"
            store = _STORE + (_STORE_BIASES if first.args.get("bias") is not None else "")
            yield match_of(
                [lanes],
                message=f"{len(pack.ops):,} linears with {describe(weights.first)} weights run one by one, "
                f"on {inputs}.",
                fix=f"{store}# In forward:\n{fix_for(lanes, _FORWARD)}",
                site=first.site,
                count=sum(len(each.ops) for each in lanes.linears),
                modelled_s=lane_cost(lanes).overhead_s,
                trial=HandEdit(stacked=stacked).trial,
            )


def _uneven(group: UnevenLinears, graph: Graph) -> Match:
    widths, features = group.widths, group.parameters[0][0].shape[1]
    bias = "" if len(group.parameters) > 1 else ", bias=False"
    use = "self.heads(x)" if group.join else "self.heads(x).split(widths, dim=-1)"
    return Match(
        message=f"{len(widths):,} linears with {min(widths)} to {max(widths)} outputs run one by one, "
        "on one input.",
        fix="# In __init__, keep one layer for all. Old checkpoints need their weights concatenated.\n"
        f"self.heads = nn.Linear({features}, sum(widths){bias})\n# In forward:\nresults = {use}",
        ops=group.ops,
        count=len(widths),
        modelled_s=group.cost.overhead_s,
        basis=BASIS,
        trial=HandEdit(stacked=group.parameters, widened=group).trial,
        unreachable=graph_break(group.ops, graph),
    )
