"""Collects the pieces in a list, in the user's source."""

import ast

from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.rules.edits import editable, keyword
from torchtidy.source.editor import SourceEditor
from torchtidy.source.edits import Edit, NoEdit
from torchtidy.source.variables import binds, block_of, declared, definition_before, reads, scope_of

from .matcher import Growth

_JOINS = ("cat", "concat", "concatenate", "vstack", "hstack")


def join_once(growth: Growth, graph: Graph) -> Edit:
    editor, statement = editable(growth.joins[-1].site)
    source, node, calls = editor.source, statement.node, statement.calls(*_JOINS)
    if growth.form not in ("chained", "across steps") or growth.piece_views:
        raise NoEdit("the tensor is read while it grows")
    if any(_is_overwritten(piece, join, graph) for join in growth.joins for piece in join.inputs):
        raise NoEdit("a piece is changed in place after it was joined")
    if not (
        isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name) and len(calls) == 1
    ):
        raise NoEdit("the join is not assigned to a plain variable")
    name, call = target.id, calls[0]
    operands = getattr(next(iter(call.args), None), "elts", [])
    pieces = [it for it in operands if name not in reads(it)]
    if (
        len(operands) != 2
        or len(pieces) != 1
        or name not in map(ast.unparse, operands)
        or keyword(call, "out")
    ):
        raise NoEdit("the join is not of the variable and one new piece")
    growing, has_first_case = _growing_statement(editor, node, call, name, pieces[0])
    loop = _loop_that_only_grows(editor, growing, name, settings=[*call.args[1:], *call.keywords])

    listed = editor.fresh(f"{name}_pieces", node)
    adding = "append(" if operands[1] is pieces[0] else "insert(0, "
    editor.replace_statement(growing, [f"{listed}.{adding}{editor.text(pieces[0])})"])
    arguments = ", ".join([listed, *map(editor.text, (*call.args[1:], *call.keywords))])
    joined = f"{editor.text(call.func)}({arguments})"
    start = definition_before(source, loop, name)
    if has_first_case and not (start and ast.unparse(start.value) == "None"):
        raise NoEdit(f"`{name}` may not be None before the loop")
    block = block_of(source, loop)
    between = block[block.index(start) + 1 : block.index(loop)] if start and start in block else [loop]
    if start and [*map(ast.unparse, start.targets)] == [name] and name not in reads(*between):
        editor.replace(start, f"{listed} = [{'' if has_first_case else editor.text(start.value)}]")
    else:
        editor.insert_before(loop, [f"{listed} = [{'' if has_first_case else name}]"])
    editor.insert_after(loop, [f"{name} = {joined}" + f" if {listed} else None" * has_first_case])
    return editor.done(f"Collect the pieces of `{name}`, and join them once")


def _is_overwritten(piece: Value, join: Op, graph: Graph) -> bool:
    """A buffer from before the step is refilled in the next one too."""
    is_lasting = graph.aliases(piece)[0].producer is None
    return bool(graph.writers(piece, after=None if is_lasting else join))


def _growing_statement(
    editor: SourceEditor, node: ast.Assign, call: ast.Call, name: str, piece: ast.expr
) -> tuple[ast.stmt, bool]:
    """The statement that adds a piece, and whether it takes the first one as it is."""
    alone, parent = ast.unparse(piece), editor.source.parents[node]
    if isinstance(choice := node.value, ast.IfExp):
        sides = {
            f"{name} is None": (choice.body, choice.orelse),
            f"{name} is not None": (choice.orelse, choice.body),
        }
        first, later = sides.get(ast.unparse(choice.test), (choice, choice))
        if later is call and ast.unparse(first) == alone:
            return node, True
    elif isinstance(parent, ast.If) and name in reads(parent.test):
        blocks = {
            f"{name} is None": (parent.body, parent.orelse),
            f"{name} is not None": (parent.orelse, parent.body),
        }
        firsts, laters = blocks.get(ast.unparse(parent.test), ([], []))
        if laters == [node] and [*map(ast.unparse, firsts)] == [f"{name} = {alone}"]:
            return parent, True
    elif node.value is call and len(node.targets) == 1:
        return node, False
    raise NoEdit("the statement does more than join")


def _loop_that_only_grows(
    editor: SourceEditor, growing: ast.stmt, name: str, settings: list[ast.AST]
) -> ast.stmt:
    """The outermost in which nothing else mentions the tensor."""
    source, own, found = editor.source, set(ast.walk(growing)), None
    scope = scope_of(source, growing)
    functions = (
        it for it in ast.walk(scope) if isinstance(it, (ast.FunctionDef, ast.Lambda)) and it is not scope
    )
    if name in declared(scope) | reads(*functions):
        raise NoEdit(f"another function can see `{name}`")
    for around in source.ancestors(growing):
        others = (it for it in ast.walk(around) if isinstance(it, ast.Name) and it not in own)
        if around is scope or any(it.id == name for it in others) or reads(*settings) & binds(around):
            break
        found = around if isinstance(around, (ast.For, ast.While)) else found
    if found is None:
        raise NoEdit(f"the loop uses `{name}` elsewhere too")
    # A join that followed an exception, or another grad mode, would not be the same.
    crossed = set(source.ancestors(growing)) - set(source.ancestors(found))
    if any(isinstance(it, ast.With) for it in crossed) or any(
        isinstance(it, ast.Try) for it in source.ancestors(found)
    ):
        raise NoEdit("the join would leave a `with` block, or an exception would skip it")
    return found
