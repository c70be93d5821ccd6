"""The FX graph of a function, in a small part of the time that Dynamo takes."""

import operator

import torch
from torch import fx
from torch.overrides import TorchFunctionMode


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs):
        super().__init__()
        self.graph = fx.Graph()
        # Holding each tensor keeps its id from being used again.
        self._nodes = {
            id(given): (given, self.graph.placeholder(f"input{n}")) for n, given in enumerate(inputs)
        }

    def nodes(self, structure):
        return fx.node.map_aggregate(structure, lambda x: self._nodes[id(x)][1] if torch.is_tensor(x) else x)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        args, kwargs = self.nodes((args, kwargs or {}))
        if name in ("__getitem__", "__setitem__"):
            node = self.graph.call_function(getattr(operator, name.strip("_")), args)
        elif not any(map(torch.is_tensor, result if isinstance(result, tuple) else [result])):
            return result  # a size
        elif name == "__get__":
            node = self.graph.call_function(getattr, (args[0], function.__self__.__name__))
        elif getattr(torch.Tensor, name, None) is function or name.startswith("__"):
            node = self.graph.call_method(name, args, kwargs)
        else:
            node = self.graph.call_function(function, args, kwargs)
        for position, piece in enumerate(result if isinstance(result, tuple) else ()):
            self._nodes[id(piece)] = piece, self.graph.call_function(operator.getitem, (node, position))
        self._nodes[id(result)] = result, node
        return result


def traced(function, inputs):
    copies = [given.detach().clone() for given in inputs]
    with torch.random.fork_rng([]), _Recorder(copies) as recorder:
        result = function(*copies)
    recorder.graph.output(recorder.nodes(result))
    return fx.GraphModule(torch.nn.Module(), recorder.graph)
