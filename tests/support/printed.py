"""Runs the code that a finding advises for a loop."""

import torch
import torch.nn.functional as F

from tests.support.quick_trace import traced
from torchtidy.fx.lift import lift
from torchtidy.fx.lower import as_function
from torchtidy.graph.ops import Value
from torchtidy.patterns.batching.columns import LaneColumn
from torchtidy.patterns.batching.lanes.code import batched_code
from torchtidy.patterns.batching.lanes.search import find_lanes


def assert_printed_code_agrees(fn, *inputs):
    lifted = lift(traced(fn, inputs), inputs)
    graph, found = lifted.graph, find_lanes(lifted.graph)
    given = [lifted.results[node] for node in lifted.module.graph.find_nodes(op="placeholder")]

    def computed(values, until):
        """The tensors as they are once the ops before `until` have run, and any that make them."""
        stop = max([until, *(value.producer.index + 1 for value in values if value.producer)])
        return as_function(graph.ops[:stop], given, values)(*(each.detach().clone() for each in inputs))

    def tensor_for(thing, start):
        if isinstance(thing, Value):
            return computed([thing], start)[0]
        items = thing.items if isinstance(thing, LaneColumn) else thing
        return torch.stack(computed(items, start)) if isinstance(items[0], Value) else torch.tensor(items)

    assert found
    for lanes in found:
        code = batched_code(lanes)
        assert code is not None
        scope = {name: tensor_for(thing, lanes.body[0].index) for thing, name in code.names.items()}
        exec(str(code), {"torch": torch, "F": F}, scope)
        for n, column in enumerate(lanes.joins):
            torch.testing.assert_close(scope[numbered("result", n)], computed([column.first], 0)[0])
        for n, column in enumerate(lanes.loose_columns):
            torch.testing.assert_close(scope[numbered("results", n)], computed(column.items, 0))
        for group in lanes.stores:
            base, views = group.target.pieces[0].base, group.views
            end = lanes.body[-1].index + 1
            filled = scope[code.names[base]]
            for view in computed(views, end):
                piece = filled.as_strided(view.shape, view.stride(), view.storage_offset())
                torch.testing.assert_close(piece, view)


def numbered(name, position):
    return f"{name}_{position + 1}" if position else name
