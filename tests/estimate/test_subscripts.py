import operator

import torch
from torch import fx

from torchtidy.estimate.subscripts import restore_subscripts


def test_selects_become_one_subscript_and_a_copy_an_assignment():
    graph = fx.Graph()
    x, index, y = (graph.placeholder(name) for name in ("x", "index", "y"))
    column = graph.call_function(torch.select, (x, 1, graph.call_function(torch.Tensor.item, (index,))))
    graph.call_function(torch.Tensor.copy_, (graph.call_function(torch.select, (column, 1, 3)), y))
    # The second select is on an earlier dim than the first, so the two stay apart.
    graph.output(graph.call_function(torch.select, (graph.call_function(torch.select, (x, 2, 3)), 0, 1)))
    restore_subscripts(graph)

    calls = [node.target for node in graph.nodes if node.op == "call_function"]
    assert calls == [operator.setitem, operator.getitem, operator.getitem]
    filled = torch.zeros(2, 3, 4)
    assert fx.GraphModule({}, graph)(filled, torch.tensor(2), torch.tensor([5.0, 7.0])).tolist() == [0, 0, 7]
    assert filled.nonzero().tolist() == [[0, 2, 3], [1, 2, 3]]
