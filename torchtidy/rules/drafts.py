"""What an edit needs to know of a pass's draft."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torchtidy.fx.base import Declined
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import is_view
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.source.edits import NoEdit
from torchtidy.source.statements import place_of

if TYPE_CHECKING:
    from torchtidy.fx.draft import Draft
    from torchtidy.fx.editor import Editor

_MOST_STATEMENTS = 12


def draft_for(match: Match, run: Run, rewrite: Callable[[Editor], None]) -> Draft:
    from torchtidy.fx.draft import draft

    try:
        drafted = match.draft or draft(
            run.dataflow(), match.ops, rewrite, site=match.site, assumed=match.assumed
        )
    except Declined as refusal:
        raise NoEdit(str(refusal)) from None
    if drafted.code.missing:
        raise NoEdit(f"the source has no name for {next(iter(drafted.code.missing.values()))}")
    if not drafted.removed or len(drafted.code.statements) > _MOST_STATEMENTS:
        raise NoEdit("it would not be shorter than what is there")
    return drafted


def ops_that_go(drafted: Draft, graph: Graph) -> set[Op]:
    """With those that the new code runs again itself."""
    gone, new = set(drafted.removed), set(drafted.ops)
    recorded = graph.ops
    for op in reversed(drafted.ops):
        is_recorded = 0 <= op.index < len(recorded) and recorded[op.index] is op
        users = (user for value in op.outputs for user in value.users if user.phase != "backward")
        if is_recorded and all(user in gone or user in new for user in users):
            gone.add(op)
    text = "\n".join(drafted.code.statements)
    for value, expression in drafted.code.inputs.items():
        if (
            isinstance(value, Value) and "(" in expression
        ):  # such as `layer(x)`, which moves into the new code
            moved = _run_by_its_statement(value, gone)
            is_work = not all(map(is_view, moved))
            if any(op.random or op.writes for op in moved) or (is_work and text.count(expression) > 1):
                raise NoEdit(f"`{expression}` would run again")
            gone.update(moved)
    return gone


def _run_by_its_statement(value: Value, gone: set[Op]) -> list[Op]:
    """The ops that made a value, within the statement that hands it to one of `gone`."""
    place = next((place_of(user.site) for user in value.users if user in gone), None)
    found: list[Op] = []
    pending = [value]
    while pending:
        op = pending.pop().producer
        if op is not None and op not in found and place_of(op.site) == place:
            found.append(op)
            pending += op.inputs
    return found


def statements_of(drafted: Draft) -> list[str]:
    """A result that is new anyway needs no copy to be contiguous."""
    copied = [op.inputs[0].producer for op in drafted.ops if op.name == "clone"]
    if not all(op in drafted.ops and not is_view(op) for op in copied if op) or None in copied:
        return drafted.code.statements
    clone = ".clone(memory_format=torch.contiguous_format)"
    return [text.replace(clone, ".contiguous()") for text in drafted.code.statements]
