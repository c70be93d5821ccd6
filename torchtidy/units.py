"""Quantities as people read them."""


def size(count: float) -> str:
    """Bytes, in the binary unit that suits them."""
    for unit, each in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= each:
            return f"{count / each:,.1f} {unit}"
    return f"{count:.0f} B"
