"""The memory section as text and tables, which each format then lays out in its own way."""

from collections.abc import Sequence

from torchtidy.model.memory import Memory, MemoryLine
from torchtidy.report import wording
from torchtidy.report.profile_tables import ProfileTable, Row
from torchtidy.units import size

# The page's colours, which are named after the parts of a step.
PARTS = {
    "parameters": "data",
    "gradients": "backward",
    "optimizer state": "optimizer",
    "activations": "forward",
    "temporaries": "communication",
    "other": "waiting",
    "unknown": "idle",
}
_UNPLACED = {"other": "other tensors", "unknown": "not attributed"}
_SMALLEST_SHARE = 0.005


def headline(memory: Memory) -> str:
    held = f"{size(memory.peak_bytes)} on {memory.device}"
    opening = f"Out of memory with {held} in use" if memory.out_of_memory else f"Memory peaks at {held}"
    growth = f", and grows by {size(memory.growth_bytes or 0)} a step" if is_growing(memory) else ""
    return opening + growth


def is_growing(memory: Memory) -> bool:
    """A few scalars a step are someone's log."""
    return (memory.growth_bytes or 0) >= 16 * 1024


def kinds(memory: Memory) -> list[tuple[str, int, float]]:
    """Each kind worth naming, with its bytes and its share of the peak."""
    shares = ((kind, held, wording.fraction(held, memory.peak_bytes)) for kind, held in memory.kinds.items())
    return [each for each in shares if each[2] >= _SMALLEST_SHARE]


def overview(memory: Memory) -> str:
    parts = ", ".join(f"{kind} {wording.percent(share)}" for kind, _, share in kinds(memory))
    return f"{headline(memory)}: {parts}." if parts else f"{headline(memory)}."


def tables(memory: Memory, most: int) -> list[ProfileTable]:
    title = "What held the memory" if memory.out_of_memory else "Alive at the peak"
    about = "Each tensor is at the line that allocated it, and backward's are at the forward line."
    made = [_table("memory", title, " ".join(filter(None, [about, memory.note])), memory.lines, most)]
    if is_growing(memory):
        about = "What a step allocates and keeps, in the place of nothing older."
        made.append(_table("growth", "Added in each step", about, memory.growth_lines, most))
    return [table for table in made if table.rows]


def _table(key: str, title: str, about: str, lines: Sequence[MemoryLine], most: int) -> ProfileTable:
    total = sum(line.bytes for line in lines)
    largest = sorted(lines, key=lambda line: -line.bytes)[:most]
    shown = [line for line in largest if line.bytes >= _SMALLEST_SHARE * total]
    left = total - sum(line.bytes for line in shown)
    share = wording.fraction(left, total)
    rest = Row("the rest", "", share, (wording.percent(share), size(left), "", ""))
    rows = [_row(line, total) for line in shown]
    headers = ("share", "size", "tensors", "kind")
    return ProfileTable(key, title, about, "line", headers, rows, rest if share >= _SMALLEST_SHARE else None)


def _row(line: MemoryLine, total: int) -> Row:
    share = wording.fraction(line.bytes, total)
    name = wording.place(line.file, line.line) if line.file else _UNPLACED.get(line.kind, line.kind)
    holder = f"held by {line.held_by}" if line.held_by else ""
    function = f"in {line.function}" if line.function not in (None, "<module>") else ""
    figures = (
        wording.percent(share),
        size(line.bytes),
        f"{line.tensors:,}" if line.tensors else "-",
        line.kind,
    )
    parts = ((PARTS[line.kind], share),)
    return Row(name, line.source, share, figures, holder or function, parts, file=line.file, line=line.line)
