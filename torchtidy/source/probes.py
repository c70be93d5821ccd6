"""Lines that have a rerun compare what some statements compute, whether or not it reaches a loss."""

import ast
from collections.abc import Iterator, Sequence

from torchtidy.source.edits import Splice
from torchtidy.source.parsed import SourceFile
from torchtidy.source.variables import binds, changed_in_place, is_live_after, reads, scope_of

# A builtin of a rerun. `WATCH(name, value)` compares a value, and `@WATCH(name)` what a function returns.
WATCH = "__torchtidy_watch__"


def probes_for(source: SourceFile, changed: Sequence[ast.stmt]) -> Iterator[Splice]:
    for scope in dict.fromkeys(scope_of(source, statement) for statement in changed):
        region = region_of(source, [it for it in changed if scope_of(source, it) is scope])
        last = region[-1]
        if isinstance(scope, ast.FunctionDef) and isinstance(last, ast.Return):
            line = f"{_indent(source, scope)}@{WATCH}({f'the result of {scope.name}()'!r})\n"
            yield Splice((scope.lineno, 0), (scope.lineno, 0), line)
            continue
        bound, written = binds(*region), changed_in_place(*region)
        watched = {name for name in bound if is_live_after(source, last, name)}
        watched |= {
            ast.unparse(it) for it in written if isinstance(it, ast.Attribute) and not reads(it) & bound
        }
        targets = reads(*written)
        for loop in (node for it in region for node in ast.walk(it) if isinstance(node, ast.For)):
            targets |= reads(loop.iter) if binds(loop.target) & targets else set()
        watched |= targets - bound
        indent, after = _indent(source, last), ((last.end_lineno or 0) + 1, 0)
        for text in sorted(watched):
            lines = f"{indent}try: {WATCH}({f'`{text}`'!r}, {text})\n"
            lines += f"{indent}except (NameError, AttributeError): pass\n"
            yield Splice(after, after, lines)


def region_of(source: SourceFile, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The neighbouring statements of one block that hold all of these."""
    paths = [[*reversed(list(source.ancestors(it))), it] for it in statements]
    depth = 1
    while all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    while True:
        own = {path[depth] for path in paths}
        blocks = (value for _, value in ast.iter_fields(paths[0][depth - 1]) if isinstance(value, list))
        block = next(
            (it for it in blocks if own <= {each for each in it if isinstance(each, ast.stmt)}), None
        )
        if block is not None:
            positions = [block.index(each) for each in own]
            return block[min(positions) : max(positions) + 1]
        depth -= 1


def _indent(source: SourceFile, statement: ast.stmt) -> str:
    line = source.lines[statement.lineno - 1]
    return line[: len(line) - len(line.lstrip())]
