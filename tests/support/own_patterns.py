"""Patterns that exist for one test only."""

from contextlib import contextmanager

import torchtidy


@contextmanager
def own_pattern(slug, check, **attributes):
    members = {"slug": slug, "title": slug, "check": lambda self, run: check(run), **attributes}
    pattern = type("OwnPattern", (torchtidy.Pattern,), members)
    try:
        yield pattern
    finally:
        del pattern.slug  # discovery passes over a class that has none


def match(**fields):
    return torchtidy.Match(**{"message": "slow", "fix": "pass", **fields})
