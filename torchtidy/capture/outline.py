"""What a script has yet to do, read from its parsed source."""

import ast
from collections.abc import Iterable, Iterator

from torchtidy.source.parsed import SourceFile
from torchtidy.source.statements import called_name

_TRAINING_CALLS = frozenset({"backward", "fit", "train", "Adam", "AdamW", "SGD"})
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
LOOPS = (ast.For, ast.While)


def running_parts(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All that these hold, without the bodies of what they only define."""
    for node in nodes:
        yield node
        if not isinstance(node, _DEFINITIONS):
            yield from running_parts(ast.iter_child_nodes(node))


def statements_after(source: SourceFile, statement: ast.AST) -> list[ast.stmt]:
    """Those of its function, or of the module, that may run once it has ended."""
    later: list[ast.stmt] = []
    for node in (statement, *source.ancestors(statement)):
        parent = source.parents.get(node)
        if parent is None or isinstance(node, _DEFINITIONS):
            break
        for _, block in ast.iter_fields(parent):
            if isinstance(block, list) and node in block and isinstance(node, ast.stmt):
                later += block if isinstance(parent, LOOPS) else block[block.index(node) + 1 :]
    return later


def trains(source: SourceFile, statements: Iterable[ast.AST]) -> bool:
    """Whether they train or make an optimizer, themselves or through the file's own functions."""
    definitions = source.shared(_definitions)
    pending = list(statements)
    seen: set[str] = set()
    while pending:
        names = {called_name(node) for node in running_parts([pending.pop()]) if isinstance(node, ast.Call)}
        if not _TRAINING_CALLS.isdisjoint(names):
            return True
        pending += [part for name in names - seen for part in definitions.get(name, ())]
        seen |= names
    return False


def _definitions(source: SourceFile) -> dict[str, list[ast.stmt]]:
    """The bodies of the functions of each name."""
    bodies: dict[str, list[ast.stmt]] = {}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.FunctionDef):
            bodies.setdefault(node.name, []).extend(node.body)
    return bodies
