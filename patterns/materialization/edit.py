"""Turns `repeat` into `expand`, in the user's source."""

import ast
from functools import reduce

from torchtidy.graph.ops import Op
from torchtidy.graph.regions import is_view
from torchtidy.rules.edits import editable
from torchtidy.source.edits import Edit, NoEdit
from torchtidy.source.variables import binds, changed_in_place, reads, scope_of

from .copies import Copies


def expand_instead(found: Copies) -> Edit:
    return reduce(Edit.merged, (_expand(copy.ops[0]) for copy in found.copies))


def _expand(op: Op) -> Edit:
    editor, statement = editable(op.site)
    calls, source = statement.calls("repeat"), op.inputs[0]
    if op.name != "repeat" or len(calls) != 1 or not isinstance(calls[0].func, ast.Attribute):
        raise NoEdit("the copy is not made by one call of `repeat`")
    counts = getattr(calls[0].args[0], "elts", calls[0].args) if calls[0].args else []
    if len(counts) != op.output.ndim or any(isinstance(count, ast.Starred) for count in counts):
        raise NoEdit("the counts of `repeat` are not written out")
    added = len(counts) - source.ndim
    # A dim that only happens to be 1, as for a batch of one, could not be expanded at another size.
    is_made_so = source.is_parameter or (source.producer is not None and is_view(source.producer))
    sizes = []
    for dim, count in enumerate(counts):
        is_kept = dim >= added and ast.unparse(count) == "1"
        if not (is_kept or dim < added or (is_made_so and source.shape[dim - added] == 1)):
            raise NoEdit("it repeats a dim that is not always 1")
        sizes.append("-1" if is_kept else editor.text(count))
    scope, names = scope_of(editor.source, statement.node), binds(statement.node)
    viewed = [it.value for it in ast.walk(scope) if isinstance(it, ast.Attribute) and it.attr == "view"]
    if names & reads(*changed_in_place(scope), *viewed):
        raise NoEdit("the copy may be changed in place, or viewed")
    editor.replace(calls[0], f"{editor.operand(calls[0].func.value)}.expand({', '.join(sizes)})")
    return editor.done("Broadcast with `expand`, instead of copying with `repeat`")
