"""The one assertion that every pass's tests share."""

import os
from unittest import mock

import torch

from torchtidy.fx.rewrite import Rewrite, rewrite
from torchtidy.measure.equivalence import difference, observe


def assert_same(fn, *inputs, applied=None, declined=None, dynamic=False, parameters=(), **options):
    """Check `fn` rewritten against `fn` in eager, and return the rewrite of its graphs as one.

    `applied` names the passes that must apply (`()` for none at all), and `declined` is part of a reason that
    must be given. Gradients are compared for the inputs and for `parameters`, by default those of a module.
    `options` go to `rewrite`; with `exact=True` the bits must be the same.
    """
    results = []

    def backend(gm, example_inputs):
        results.append(rewrite(gm, example_inputs, **options))
        return results[-1].graph_module.forward

    if isinstance(fn, torch.nn.Module) and not parameters:
        parameters = list(fn.parameters())
    torch.compiler.reset()
    with mock.patch.dict(os.environ, TORCHTIDY_DEBUG="1"):
        actual = observe(torch.compile(fn, backend=backend, dynamic=dynamic), inputs, parameters)
    assert results, "Dynamo made no graph"
    result = Rewrite(
        results[-1].graph_module,
        [entry for each in results for entry in each.applied],
        [entry for each in results for entry in each.declined],
    )
    story = "\n".join([*map(str, result.applied + result.declined), result.graph_module.code[:4000]])
    problem = difference(observe(fn, inputs, parameters), actual, exact=options.get("exact", False))
    assert problem is None, f"{problem}\n{story}"
    names = {entry.name for entry in result.applied}
    if applied is not None:
        wanted = {applied} if isinstance(applied, str) else set(applied)
        assert wanted <= names if wanted else not names, story
    if declined is not None:
        assert any(declined in entry.detail for entry in result.declined), story
    return result
