"""Runs the code that a finding advises."""

import ast
import inspect
import textwrap

import torch
import torch.nn.functional as F

from tests.support.quick_trace import traced
from torchtidy.fx.draft import draft
from torchtidy.fx.lift import lift
from torchtidy.fx.lower import as_function
from torchtidy.graph.ops import Value
from torchtidy.patterns.batching.emit.apply import batch_lanes
from torchtidy.patterns.batching.lanes.search import find_lanes


def assert_printed_code_agrees(fn, *inputs):
    """For the loops of a traced function, whose tensors have no names."""
    lifted = lift(traced(fn, inputs), inputs)
    graph, found = lifted.graph, find_lanes(lifted.graph)
    given = [lifted.results[node] for node in lifted.module.graph.find_nodes(op="placeholder")]

    def computed(values, until):
        """The tensors as they are once the ops before `until` have run, and any that make them."""
        stop = max([until, *(value.producer.index + 1 for value in values if value.producer)])
        return as_function(graph.ops[:stop], given, values)(*(each.detach().clone() for each in inputs))

    def input_for(thing, start):
        if isinstance(thing, Value):
            return computed([thing], start)[0]
        return list(computed(thing, start) if isinstance(thing[0], Value) else thing)

    assert found
    for lanes in found:
        code = draft(graph, lanes.ops, lambda editor, lanes=lanes: batch_lanes(lanes, editor)).code
        scope = {name: input_for(thing, lanes.body[0].index) for thing, name in code.inputs.items()}
        scope |= {"torch": torch, "F": F}
        exec(str(code), scope)
        assert code.results or lanes.stores
        for old, new in code.results.items():
            torch.testing.assert_close(eval(new, scope), computed([old], 0)[0], msg=str(code))
        for group in lanes.stores:
            filled = scope[code.inputs[group.target.pieces[0].base]]
            for view in computed(group.views, lanes.body[-1].index + 1):
                piece = filled.as_strided(view.shape, view.stride(), view.storage_offset())
                torch.testing.assert_close(piece, view, msg=str(code))


def pasted(function, fix):
    """The function with the advice in the place of its statements that hold a line marked `# slow`."""
    source = textwrap.dedent(inspect.getsource(function))
    marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# slow")]
    (definition,) = ast.parse(source).body
    definition.decorator_list = []
    slow = [each for each in definition.body if any(each.lineno <= n <= each.end_lineno for n in marked)]
    first, last = (definition.body.index(each) for each in (slow[0], slow[-1]))
    definition.body[first : last + 1] = ast.parse(fix).body
    scope = dict(function.__globals__)
    exec(ast.unparse(definition), scope)
    return scope[function.__name__]
