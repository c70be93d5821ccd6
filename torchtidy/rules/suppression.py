"""`# torchtidy: ignore[slug]` comments."""

import ast
import io
import re
import tokenize
from collections.abc import Collection

from torchtidy.errors import unknown_name
from torchtidy.source.places import Site, is_framework, source_lines

_DIRECTIVE = re.compile(r"#\s*torchtidy\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?")
_EVERY_PATTERN = "*"


class Suppressions:
    """A comment covers its whole statement, the block that it heads, and all that those call."""

    def __init__(self, known_slugs: Collection[str]) -> None:
        self.warnings: list[str] = []
        self._known = known_slugs
        self._by_file: dict[str, list[tuple[range, str]]] = {}

    def covers(self, slug: str, site: Site) -> bool:
        return any(
            frame.line in lines and ignored in (slug, _EVERY_PATTERN)
            for frame in site.frames
            for lines, ignored in self._directives(frame.file)
        )

    def _directives(self, file: str) -> list[tuple[range, str]]:
        if file not in self._by_file:
            self._by_file[file] = [] if is_framework(file) else self._read(file)
        return self._by_file[file]

    def _read(self, file: str) -> list[tuple[range, str]]:
        text = "".join(source_lines(file))
        if not _DIRECTIVE.search(text):
            return []
        try:
            tree = ast.parse(text)
            tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
        except (SyntaxError, ValueError, tokenize.TokenError):
            return []
        found = []
        for token in tokens:
            if token.type == tokenize.COMMENT and (directive := _DIRECTIVE.search(token.string)):
                line = token.start[0]
                slugs = (directive[1] or _EVERY_PATTERN).replace(",", " ").split()
                found += [(_reach(tree, line), slug) for slug in slugs]
                for slug in set(slugs) - {_EVERY_PATTERN, *self._known}:
                    self.warnings.append(f"{file}:{line}: {unknown_name('pattern', slug, self._known)}")
        return found


def _reach(tree: ast.AST, line: int) -> range:
    """The lines of the innermost statement that a comment on this line belongs to."""
    reach = range(line, line + 1)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt):
            whole = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            body = getattr(node, "body", None)
            own = range(node.lineno, max(body[0].lineno, node.lineno + 1)) if body else whole
            if line in own:
                reach = whole
    return reach
