"""Random programs of views, joins and in-place changes, rewritten and compared with eager.

TORCHTIDY_EXAMPLES=20000 makes it a long run, and TORCHTIDY_SEED another one.
"""

import operator
import os
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import torch
from hypothesis import HealthCheck, event, given, seed, settings
from hypothesis import strategies as st
from torch import fx

import torchtidy
from benchmarks.copies import copies
from torchtidy.measure.equivalence import difference, observe

SHAPES = [(12,), (4, 6), (2, 6, 4), (2, 4, 3, 2), (3, 1, 4), (6, 6), (0, 4)]
MODES = {
    "training": nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


class Program:
    """Builds a graph and runs it alongside, so that each draw knows the shapes so far."""

    def __init__(self, random):
        self.random, self.graph, self.values = random, fx.Graph(), {}
        self.inputs = []
        shape = random.choice(SHAPES)
        for position in range(random.randint(1, 3)):
            self.inputs.append(self._input(shape))
            source = self.inputs[-1]
            copy = source.new_empty_strided(source.shape, source.stride()).copy_(source)
            self.values[self.graph.placeholder(f"x{position}")] = copy
        moves = [self.rejoin] * 5 + [self.unjoin] * 2 + [self.resplit, self.compute, self.mutate, self.view]
        for _ in range(random.randint(1, 5)):
            random.choice(moves)()
        results = [node for node in self.tensors() if not node.users and random.random() < 0.9]
        results += [self.any() for _ in range(random.randint(not results, 1))]
        self.graph.output([self.finish(node) for node in results])

    def _input(self, shape):
        random = self.random
        generator = torch.Generator().manual_seed(len(self.inputs))
        tensor = torch.randn(shape, generator=generator)
        layout = random.choice(["plain", "plain", "plain", "reversed", "channels_last", "gaps"])
        if layout == "reversed":
            order = list(range(len(shape)))[::-1]
            tensor = tensor.permute(order).contiguous().permute(order)
        elif layout == "channels_last" and len(shape) == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        elif layout == "gaps":
            tensor = torch.stack([tensor, tensor], -1)[..., 0]
        if random.random() < 0.05:
            tensor = tensor.double()
        return tensor.requires_grad_(random.random() < 0.75)

    def call(self, target, *args):
        """None where eager refuses the call."""
        given = fx.node.map_arg(args, self.values.__getitem__)
        try:
            result = getattr(given[0], target)(*given[1:]) if isinstance(target, str) else target(*given)
        except (RuntimeError, IndexError, ValueError):
            return None
        node = (self.graph.call_method if isinstance(target, str) else self.graph.call_function)(target, args)
        self.values[node] = result
        return node

    def tensors(self):
        return [
            node for node, value in self.values.items() if torch.is_tensor(value) and value.numel() < 2000
        ]

    def any(self):
        nodes = self.tensors()
        return nodes[-1] if self.random.random() < 0.4 else self.random.choice(nodes)

    def dim(self, node, extra=0):
        ndim = max(self.values[node].ndim + extra, 1)
        return self.random.randint(-ndim, ndim - 1)

    def cut(self, node, dim, bounds=None):
        return [piece for piece in self._cut(node, dim, bounds) if piece is not None]

    def _cut(self, node, dim, bounds):
        random = self.random
        if not self.values[node].ndim:
            return [node]
        size = self.values[node].shape[dim]
        how = random.choice(
            ["split", "chunk", "sections", "tensor_split", "unbind", "slice", "narrow", "select"]
        )
        if bounds is None:
            bounds = [0, *sorted(random.randint(0, size) for _ in range(random.randint(0, 3))), size]
            if random.random() < 0.5:
                bounds = [*range(0, max(size, 1), random.randint(1, 3)), size]
        else:
            how = random.choice(["sections", "slice", "narrow"])
        spans = list(pairwise(bounds))
        lead = (slice(None),) * (dim % self.values[node].ndim)
        if how == "slice" and random.random() < 0.2:
            return [self.call(operator.getitem, node, (*lead, slice(at, None, 2))) for at in (0, 1)]
        if how == "slice":
            return [self.call(operator.getitem, node, (*lead, slice(*span))) for span in spans]
        if how == "narrow":
            return [self.call("narrow", node, dim, low, high - low) for low, high in spans]
        if how == "select":
            return [self.call("select", node, dim, at - size * random.randint(0, 1)) for at in range(size)]
        if how == "unbind":
            whole = self.call("unbind", node, dim)
        elif how == "sections":
            whole = self.call("split", node, [high - low for low, high in spans], dim)
        else:
            whole = self.call(how, node, random.randint(1, 4), dim)
        return [self.call(operator.getitem, whole, at) for at in range(len(self.values.get(whole, ())))]

    def rearrangement(self, node):
        random, shape = self.random, self.values[node].shape
        return random.choice(
            [
                ("unsqueeze", self.dim(node, 1)),
                ("squeeze", self.dim(node)),
                ("transpose", self.dim(node), self.dim(node)),
                ("movedim", self.dim(node), self.dim(node)),
                ("flatten", random.randint(0, max(len(shape) - 1, 0))),
                ("unflatten", self.dim(node), (2, -1)),
                ("reshape", (random.randint(1, 4), -1)),
                ("view", (-1,)),
                ("contiguous",),
                ("clone",),
            ]
        )

    def rejoin(self):
        random, base = self.random, self.any()
        dim = self.dim(base)
        pieces = self.cut(base, dim)
        if random.random() < 0.2:
            inner = dim if random.random() < 0.5 else self.dim(base)
            pieces = [
                part
                for piece in pieces
                for part in (
                    self.cut(piece, inner) if self.values[piece].ndim == self.values[base].ndim else [piece]
                )
            ]
        while pieces and random.random() < 0.3:
            name, *args = self.rearrangement(pieces[0])
            pieces = [self.call(name, piece, *args) or piece for piece in pieces]
        if pieces and random.random() < 0.12:
            self.mutate(random.choice([base, *pieces]))
        for _ in range(random.choice([1, 1, 1, 2])):
            self.join(self.selection(pieces[:40]), dim)

    def selection(self, pieces):
        random = self.random
        while pieces and random.random() < 0.4:
            at = random.randint(0, len(pieces) - 1)
            head, tail = pieces[:at], pieces[at:]
            other = (random.random() < 0.2 and self.call("cos", pieces[at])) or self.any()
            edits = [tail, head + tail[1:], tail + head, pieces[::2], pieces[::-1], [*head, tail[0], *tail]]
            pieces = random.choice([*edits, [*head, other, *tail]])
        return pieces

    def join(self, parts, dim):
        random = self.random
        if not parts:
            return None
        named = random.choice([torch.hstack, torch.vstack, torch.dstack, torch.column_stack])
        calls = [
            (torch.cat, parts, dim),
            (torch.cat, parts, self.dim(parts[0])),
            (torch.stack, parts, self.dim(parts[0], 1)),
            (named, parts),
        ]
        return self.call(*random.choice(calls)) or self.call(*calls[0])

    def unjoin(self):
        random, first = self.random, self.any()
        alike = [node for node in self.tensors() if self.values[node].shape == self.values[first].shape]
        parts = [first, *(random.choice(alike) for _ in range(random.randint(1, 3)))]
        dim = self.dim(first)
        if (whole := self.join(parts, dim)) is None:
            return
        if random.random() < 0.15:
            self.mutate(random.choice([whole, *parts]))
        dim = whole.args[1] if len(whole.args) > 1 else self.dim(whole)
        size = self.values[whole].shape[dim]
        bounds = [size * at // len(parts) for at in range(len(parts) + 1)]
        pieces = self.cut(whole, dim, bounds if random.random() < 0.6 else None)
        if random.random() < 0.3:
            self.join(self.selection(pieces), dim)

    def resplit(self):
        base = self.any()
        dim = self.dim(base)
        for piece in self.cut(base, dim):
            if self.values[piece].ndim == self.values[base].ndim and self.random.random() < 0.6:
                self.cut(piece, dim)

    def view(self):
        node = self.any()
        name, *args = self.rearrangement(node)
        self.call(name, node, *args)

    def compute(self):
        node = self.any()
        self.call(
            *self.random.choice([("sin", node), ("neg", node), ("detach", node), ("add", node, self.any())])
        )

    def mutate(self, node=None):
        self.call(self.random.choice(["add_", "mul_"]), node or self.any(), 2.0)

    def finish(self, node):
        """Returned as it is, or read by an op that saves it for backward, or by one that does not."""
        how = self.random.choice([None, ("sin", node), ("neg", node), ("sum", node), ("sum", node)])
        return (how and self.call(*how)) or node


def only(position, function):
    """With the other outputs detached, a gradient that turns from zeros to None shows."""

    def call(*inputs):
        return [out if at == position else out.detach() for at, out in enumerate(function(*inputs))]

    return call


@seed(int(os.environ.get("TORCHTIDY_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("TORCHTIDY_EXAMPLES", "150")),
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True), st.sampled_from(["training"] * 3 + list(MODES)), st.booleans())
def test_a_random_program_does_what_it_did(random, mode, exact):
    program = Program(random)
    module, inputs = fx.GraphModule({}, program.graph), program.inputs
    position = random.randrange(len(program.graph.output_node().args[0]))

    def observations(function):
        function = MODES[mode]()(function) if mode != "training" else function
        return [observe(function, inputs), observe(only(position, function), inputs)]

    try:
        expected = observations(module.forward)
    except RuntimeError:  # autograd refuses some changes in place only when it comes to backward
        return event("eager fails")
    with MODES[mode](), mock.patch.dict(os.environ, TORCHTIDY_DEBUG="1"):
        result = torchtidy.rewrite(module, inputs, only=["split-cat"], exact=exact)
    event("rewritten" if result.modified else "declined" if result.declined else "no match")
    story = "\n".join([module.code, result.graph_module.code, *map(str, result.applied + result.declined)])
    for before, after in zip(expected, observations(result.graph_module.forward), strict=True):
        assert (problem := difference(before, after, exact=exact)) is None, f"{problem}\n{story}"
    if result.modified and not any("measured" in entry.detail for entry in result.applied):
        with MODES[mode]() if mode == "no_grad" else nullcontext():
            assert copies(result.graph_module, *inputs).nbytes <= copies(module, *inputs).nbytes, story
