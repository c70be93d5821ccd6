"""Gives all the pieces that a loop takes from a tensor with one op."""

from torchtidy.dataflow.selects import Selects
from torchtidy.passes.base import Declined
from torchtidy.passes.editor import Editor


def unbind_selects(selects: Selects, edit: Editor) -> None:
    source, span = selects.source, selects.span
    if edit.graph.writers(source, selects.ops[0]):
        raise Declined("the tensor is changed in place, which autograd forbids once it has been unbound")
    others = set(source.users).difference(selects.ops)
    if source.requires_grad and (len(others) > 1 or len(set(selects.starts)) < len(selects.starts)):
        edit.inexact()  # the gradients are added in another order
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
