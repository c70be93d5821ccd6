"""Finding the patterns: ours, those of installed packs, and the user's own subclasses."""

from torchtidy.packs import implementations
from torchtidy.rules.pattern import Pattern


def patterns() -> dict[str, type[Pattern]]:
    """Every pattern by slug."""
    return implementations(Pattern, "slug")
