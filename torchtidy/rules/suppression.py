"""`# torchtidy: ignore[slug]` comments."""

import re
from collections.abc import Collection

from torchtidy.errors import unknown_name
from torchtidy.source.parsed import SourceFile, is_outdated, source_of
from torchtidy.source.places import Site, is_framework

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
        source = source_of(file)
        if is_outdated(file):
            self.warnings.append(
                f"{file} was edited after Python loaded it, so its lines and comments were not read."
            )
        found = []
        for line, comment in source.comments() if _DIRECTIVE.search(source.text) else ():
            if directive := _DIRECTIVE.search(comment):
                slugs = (directive[1] or _EVERY_PATTERN).replace(",", " ").split()
                found += [(_reach(source, line), slug) for slug in slugs]
                for slug in set(slugs) - {_EVERY_PATTERN, *self._known}:
                    self.warnings.append(f"{file}:{line}: {unknown_name('pattern', slug, self._known)}")
        return found


def _reach(source: SourceFile, line: int) -> range:
    """The lines of the innermost statement that a comment on this line belongs to, with its blocks."""
    for node in source.statements_on(line)[-1:]:
        return range(node.lineno, (node.end_lineno or node.lineno) + 1)
    return range(line, line + 1)
