"""The `torch.compile` backend: our passes, and then the graph as Python runs it, or another compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from torchtidy import compat
from torchtidy.dynamo.handlers import leaving_modes_on_error
from torchtidy.dynamo.record import Rewrites
from torchtidy.dynamo.tied_gradients import unless_hooks_would_notice
from torchtidy.dynamo.tracing import Retrace, indexes_with_tensor, is_left_alone
from torchtidy.errors import unknown_name
from torchtidy.fx.fallback import sharing
from torchtidy.fx.integers import integer_inputs, while_integers_hold, with_integers
from torchtidy.fx.lift import has_storage
from torchtidy.fx.lower import CONSTANT_PREFIX
from torchtidy.fx.nodes import example_of
from torchtidy.fx.registry import select_passes
from torchtidy.fx.rewrite import Rewrite, rewrite


@dataclass(frozen=True, kw_only=True)
class Options:
    backend: str | None = None
    exact: bool = False
    disable: tuple[str, ...] = ()
    allow_random: bool = False

    def __post_init__(self) -> None:
        select_passes(disable=self.disable)
        if self.backend is not None and self.backend not in (known := torch.compiler.list_backends(())):
            raise unknown_name("backend", str(self.backend), known)


class Compiler:
    """A Dynamo backend that keeps a record."""

    __name__ = "torchtidy"

    def __init__(self, options: Options) -> None:
        self.options = options
        self.rewrites = Rewrites()
        self.may_retrace = False
        self.rewritten_runs = 0

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        result = self._rewrite(gm, example_inputs)
        compiled: Callable[..., Any] = result.graph_module.forward
        if self.options.backend is not None:
            if self.may_retrace and indexes_with_tensor(result.graph_module):
                raise Retrace
            _declare_constants(result.graph_module)
            compiled = compat.compiler_named(self.options.backend)(result.graph_module, example_inputs)
        elif integers := integer_inputs(gm, example_inputs):
            special = self._rewrite(with_integers(gm, integers), example_inputs)
            if len(special.applied) > len(result.applied) and not special.writes_inputs:
                general = gm.forward if result.writes_inputs else compiled
                result, compiled = (
                    special,
                    while_integers_hold(special.graph_module.forward, general, integers),
                )
        self.rewrites.graphs += 1
        self.rewrites.applied += result.applied
        self.rewrites.declined += result.declined
        if result.modified and result.writes_inputs:
            compiled = _unless_sharing_changes(compiled, gm.forward, example_inputs)
        if result.modified and self.options.backend is None:
            if result.graph_module is not gm:
                compiled = unless_hooks_would_notice(compiled, gm, result.graph_module)
            compiled = self._counted(_unless_in_forward_ad(compiled, gm.forward))
        if any(gm.graph.find_nodes(op="call_function", target=switch) for switch in compat.mode_switches()):
            compiled = leaving_modes_on_error(compiled)
        return compiled

    def _counted(self, rewritten: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            self.rewritten_runs += 1
            return rewritten(*inputs)

        return run

    def _rewrite(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Rewrite:
        options = self.options
        inner = []
        if options.backend is None:
            for node in gm.graph.find_nodes(op="call_function", target=compat.checkpoint_operator()):
                inner.append(self._restore_checkpoint(gm, node))
            if inner:
                gm.recompile()
        result = rewrite(
            gm,
            example_inputs,
            exact=options.exact,
            disable=options.disable,
            allow_random=options.allow_random,
        )
        for each in inner:
            result.applied += each.applied
            result.declined += each.declined
        return result

    def _restore_checkpoint(self, gm: fx.GraphModule, node: fx.Node) -> Rewrite:
        """Dynamo's checkpoint counts on a compiler to replay the random stream, so put the real one back."""
        name = str(node.all_input_nodes[0].target)
        body = getattr(gm, name)
        result = self._rewrite(body, [example_of(each) for each in body.graph.find_nodes(op="placeholder")])
        if result.writes_inputs:
            result = Rewrite(body)
        setattr(gm, name, result.graph_module)
        context = compat.checkpoint_context(body)

        def checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
            options = {**options, "use_reentrant": False, **({"context_fn": context} if context else {})}
            return _checkpoint_activations(body.forward, args, options)

        node.target = checkpointed
        return result


def backend(
    gm: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(fn, backend="torchtidy", options={"exact": True, "disable": ["split-cat"]})`."""
    known = [each.name for each in fields(Options)]
    for name in options or ():
        if name not in known:
            raise unknown_name("option", name, known)
    chosen = Options(**(options or {}))
    frame = compat.frame_being_compiled()
    if chosen.backend is None and frame is not None and is_left_alone(frame):
        raise compat.skip_frame("torchtidy leaves optimizers as they are")
    return Compiler(chosen)(gm, example_inputs)


def _checkpoint_activations(body: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Dynamo makes an argument of all that a body reads, but a checkpoint's arguments must not change.

    So weights and buffers, such as a batch norm's counter, go back to being read directly.
    """
    tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    saved = [
        at for at, arg in tensors.items() if arg.requires_grad and not isinstance(arg, torch.nn.Parameter)
    ]
    others = [None if at in saved else arg for at, arg in enumerate(args)]
    # A checkpoint replays the random streams of its arguments' devices.
    markers = [torch.empty(0, device=device) for device in {arg.device for arg in tensors.values()}]

    def run(*activations: Any) -> Any:
        given = dict(zip(saved, activations, strict=False))
        return body(*(given.get(at, arg) for at, arg in enumerate(others)))

    return checkpoint(run, *(args[at] for at in saved), *markers, **options)


def _declare_constants(gm: fx.GraphModule) -> None:
    """Compilers trace with fake tensors, and take a real one only in the way that `torch.tensor` gives it."""
    for node in gm.graph.find_nodes(op="get_attr"):
        if node.target.startswith(CONSTANT_PREFIX):
            with gm.graph.inserting_after(node):
                lifted = gm.graph.call_function(torch.ops.aten.lift_fresh_copy.default)
            node.replace_all_uses_with(lifted)
            lifted.args = (node,)
    gm.recompile()


def _unless_in_forward_ad(rewritten: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo does not guard on dual tensors, and fused kernels have no forward derivative."""

    def choose(*inputs: Any) -> Any:
        return (original if compat.is_in_forward_ad() else rewritten)(*inputs)

    return choose


def _unless_sharing_changes(
    rewritten: Callable[..., Any], original: Callable[..., Any], examples: Sequence[Any]
) -> Callable[..., Any]:
    """Dynamo does not guard which inputs share memory, and a rewrite that moves a write depends on it."""
    is_dense = [has_storage(given) for given in examples]
    expected = sharing(compress(examples, is_dense))

    def choose(*inputs: Any) -> Any:
        return (rewritten if sharing(compress(inputs, is_dense)) == expected else original)(*inputs)

    return choose
