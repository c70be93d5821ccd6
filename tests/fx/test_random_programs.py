"""All passes together, on programs that mix repeats, constants, views, writes, modes and random draws."""

import os
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

import torchtidy
from torchtidy.measure.equivalence import difference, observe

EXAMPLES = int(os.environ.get("TORCHTIDY_EXAMPLES", "60"))

# Each takes two 4 by 4 tensors and gives one.
STEPS = {
    "exp": lambda a, b: a.mul(0.1).exp(),
    "sin": lambda a, b: a.sin(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "silu": lambda a, b: a * a.sigmoid(),
    "log softmax": lambda a, b: a.tanh().softmax(1).log(),
    "diag": lambda a, b: a @ b[0].diag(),
    "repeat": lambda a, b: a + b[:1].repeat(4, 1),
    "table": lambda a, b: torch.ones_like(a).cumsum(0).cos(),
    "round trip": lambda a, b: torch.cat(a.chunk(2, 1), 1),
    "join and part": lambda a, b: torch.cat([a, b]).chunk(2)[1],
    "rows": lambda a, b: torch.stack([a[row] * 2 for row in range(4)]),
    "transpose": lambda a, b: a.t(),
    "reshape": lambda a, b: a.reshape(16).view(4, 4),
    "contiguous": lambda a, b: a.contiguous(),
    "detach": lambda a, b: a.detach(),
    "clone": lambda a, b: a.clone(),
    "dropout": lambda a, b: torch.nn.functional.dropout(a),
    "write": lambda a, b: a.add_(1),
    "write a row": lambda a, b: (a[1].mul_(0.5), b)[1],
    "write another": lambda a, b: a.add_(b.tanh()),
}
PICK = st.integers(0, 5)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), PICK, PICK, st.booleans()), min_size=2, max_size=7
)


def function_of(program, returned):
    def function(x, y):
        made = [x, y]
        for name, first, second, is_repeated in program:
            a, b = made[~first % len(made)], made[~second % len(made)]
            made += [STEPS[name](a, b) for _ in range(1 + is_repeated)]
        return [made[~position % len(made)] for position in returned]

    return function


def changed_by_the_caller(function):
    def changed(x, y):
        first, *rest = function(x, y)
        return first.add_(1), *rest

    return changed


@settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None)
@given(PROGRAMS, st.lists(PICK, min_size=1, max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_nothing_that_a_caller_can_see_changes(program, returned, has_gradients, is_changed, exact):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(4, 4, generator=generator).double().requires_grad_(has_gradients) for _ in range(2)]
    module = fx.symbolic_trace(function_of(program, returned))
    call = changed_by_the_caller if is_changed else lambda function: function
    try:
        expected = observe(call(module.forward), inputs)
    except RuntimeError:  # autograd refuses the program itself
        return
    with mock.patch.dict(os.environ, TORCHTIDY_DEBUG="1"):
        result = torchtidy.rewrite(module, inputs, exact=exact)
    actual = observe(call(result.graph_module.forward), inputs)
    assert difference(expected, actual, exact=exact) is None, f"{result.applied}\n{result.graph_module.code}"
