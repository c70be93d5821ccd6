"""Gives all the pieces that a loop takes from a tensor with one op."""

from torchtidy.fx.base import Declined
from torchtidy.fx.editor import Editor
from torchtidy.graph.regions import sole_reader

from ..selects import Selects


def unbind_selects(selects: Selects, edit: Editor) -> None:
    source, span = selects.source, selects.span
    if edit.graph.writers(source, selects.ops[0]):
        raise Declined("the tensor is changed in place, which autograd forbids once it has been unbound")
    if source.requires_grad and _reorders_gradients(selects):
        edit.inexact()
    edit.before(selects.ops[0])
    end = span[-1] + selects.pitch
    if (span.start, end) != (0, source.shape[selects.dim]):
        source = edit.call("slice.Tensor", source, selects.dim, span.start, end)
    if selects.width is None:
        pieces = edit.call_many("unbind.int", source, selects.dim)
    else:
        pieces = edit.call_many("split_with_sizes", source, [selects.width] * len(span), selects.dim)
    for op, start in zip(selects.ops, selects.starts, strict=True):
        edit.replace(op.output, pieces[span.index(start)])
    edit.note(f"{len(selects.ops)} pieces come from one {'unbind' if selects.width is None else 'split'}")


def _reorders_gradients(selects: Selects) -> bool:
    """Whether an element's gradient may have three terms or more, whose order then shows in its last bit."""
    ops = selects.ops
    while len(sources := {op.inputs[0] for op in ops}) > 1:  # as in `x[:4, t]`, which slices each time
        ops = [value.producer for value in sources if value.producer and sole_reader(value)]
        if len(ops) < len(selects.ops):
            return True
    [source] = sources
    others = sum(user.inputs.count(source) for user in set(source.users).difference(ops))
    is_shared = source.escapes or source.producer is None
    return others + is_shared > 1 or len(set(selects.starts)) < len(selects.starts)
