"""A large tensor that a variable keeps alive through the peak, after its last use."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.costs.allocations import BEFORE, NEVER, Allocations, MemoryBlock
from torchtidy.graph import families
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import Rule
from torchtidy.source.editor import SourceEditor
from torchtidy.source.edits import Edit
from torchtidy.source.parsed import SourceFile, source_of
from torchtidy.source.places import Frame, Site, is_library
from torchtidy.source.statements import called_name, statement_at
from torchtidy.units import size

_SMALLEST_BYTES, _SMALLEST_SHARE = 16 * 2**20, 0.25  # of the peak
# Autograd keeps no tensor for these, and for the second kind only their inputs.
_SAVE_NOTHING = frozenset(
    {"sum", "mean", "add", "sub", "neg", "clone", "detach", "expand", "contiguous"}
).union(families.CASTS, families.RESHAPES, families.TRANSPOSES, families.CUTS, families.JOINS)
_SAVE_INPUTS = families.MATMULS | {
    "linear",
    "mul",
    "conv1d",
    "conv2d",
    "conv3d",
    "embedding",
    "einsum",
    "repeat",
}
_KEEP_THEIR_ARGUMENT = frozenset({"append", "appendleft", "extend", "insert", "put", "setdefault", "setattr"})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


@dataclass(frozen=True)
class Variable:
    name: str
    site: Site  # of its assignment
    last_reader: ast.stmt  # in the block of that assignment
    last_frame: Frame


@dataclass
class Lingering:
    variable: Variable
    value: Value
    saving_bytes: int
    peak_bytes: int


class LingeringTensor(Rule[Lingering]):
    """A variable keeps a large tensor alive after its last use, while the step reaches its peak of memory.

    ## Why it is slow

    A tensor is freed when its last reference goes, which for a variable is the end of the function, or the
    next assignment. Until then it adds to all that the rest of the step allocates, and so limits the batch.

    It is reported where freeing it would lower the peak by a quarter, and by 16 MiB or more.

    ## Example

    ```python
    distances = torch.cdist(queries, memory_bank)
    nearest = distances.argmin(1)
    loss = model(memory_bank[nearest]).mean()
    loss.backward()
    ```

    ## Fix

    Delete the variable after its last use, or give the tensor no name.

    ```python
    nearest = distances.argmin(1)
    del distances
    ```
    """

    slug = "lingering-tensor"
    title = "Large tensor alive after its last use"

    def find_in_run(self, run: Run) -> Iterator[Lingering]:
        graph, allocations = run.dataflow(), run.shared(Allocations.of)
        if allocations is None or run.memory is None or not run.memory.is_whole or run.memory.is_first_step:
            return
        _, peak = allocations.peak
        least = max(_SMALLEST_BYTES, _SMALLEST_SHARE * peak)
        ends = {op: allocations.trace.host.end.item(row) for row, op in run.memory.ops.items()}
        idle = defaultdict(list)
        for block in allocations.blocks:
            if block.size >= least and (found := _idle_spans(block, allocations, graph, ends)):
                idle[found[0].site.statement].append(found)
        for group in idle.values():
            saving = peak - allocations.peak_without(span for *_, spans in group for span in spans)
            if saving >= least:
                yield Lingering(group[0][0], group[0][1], saving, peak)

    def describe(self, found: Lingering, run: Run) -> Match:
        name, value, last = found.variable.name, found.value, found.variable.last_reader
        return Match(
            message=f"`{name}` holds a {value.dtype}{list(value.shape)} of {size(value.nbytes)}. "
            f"Nothing reads it after line {last.end_lineno}, but it is still alive when the step peaks at "
            f"{size(found.peak_bytes)}.",
            fix=f"del {name}  # after line {last.end_lineno}",
            site=found.variable.site,
            modelled_s=0.0,
            saving_bytes=found.saving_bytes,
            basis="the recorded step's allocations, with this tensor freed after its last use",
        )

    def edit(self, found: Lingering, run: Run) -> Edit:
        variable = found.variable
        editor = SourceEditor(source_of(variable.last_frame.file))
        editor.insert_after(variable.last_reader, [f"del {variable.name}"])
        return editor.done(f"Free {variable.name} after its last use")


def _idle_spans(
    block: MemoryBlock, allocations: Allocations, graph: Graph, ends: dict[Op, int]
) -> tuple[Variable, Value, list[tuple[int, int, int]]] | None:
    """When the block is held for nothing, as (bytes, start, end)."""
    maker = allocations.op_of(block)
    if maker is None or maker.phase != "forward" or maker.opaque:
        return None
    value = next((each for each in maker.outputs if 0 <= block.size - each.nbytes < 2**21), None)
    if value is None or (variable := _variable_of(value, maker, graph)) is None:
        return None
    users = [op for alias in graph.aliases(value) for op in alias.users]
    savers = [op for op in users if op.name not in _SAVE_NOTHING]
    savers += [] if maker.name in _SAVE_NOTHING | _SAVE_INPUTS else [maker]
    savers = [op for op in savers if op.backward or any(each.requires_grad for each in op.outputs)]
    last_user = max(users, key=lambda op: op.index, default=maker)
    if not all(op.backward for op in savers) or not _runs_in(
        last_user, variable.last_reader, variable.last_frame
    ):
        return None  # a graph still needs it, or another name does
    last_use = _last_op_of(last_user, variable.last_reader, variable.last_frame, graph)
    needed = max(ends.get(op, NEVER) for op in (last_use, *(node for op in savers for node in op.backward)))
    spans = [(block.size, needed, block.end)]
    if block.end == NEVER:  # it lives on into the next step, as the last step's does in this one
        older = (each for each in allocations.blocks if each.start == BEFORE and each.end != NEVER)
        twin = next((each for each in older if 0 <= block.size - each.size < 2**21), None)
        if twin is None or any(
            each.shape == value.shape and each.dtype == value.dtype for each in graph.inputs
        ):
            return None
        spans.append((twin.size, BEFORE, twin.end))
    return variable, value, spans


def _variable_of(value: Value, maker: Op, graph: Graph) -> Variable | None:
    """The user's variable that gets this tensor, where `del` after its last reader would free it."""
    for depth, frame in enumerate(maker.site.frames):
        statement = None if is_library(frame.file) else statement_at(frame)
        if statement is None or isinstance(node := statement.node, ast.Return):
            continue
        if not (isinstance(node, ast.Assign) and [type(each) for each in node.targets] == [ast.Name]):
            return None
        if all(each.storage != value.storage for each in _last_op_of(maker, node, frame, graph).outputs):
            return None
        name = ast.unparse(node.targets[0])
        uses = _uses(name, node, statement.source)
        if any(isinstance(statement.source.parents[use], ast.Return) for use in uses):
            continue
        last = _last_reader(uses, node, statement.source)
        site = maker.site._replace(frames=maker.site.frames[depth:])
        return Variable(name, site, last, frame) if last else None
    return None


def _uses(name: str, assignment: ast.stmt, source: SourceFile) -> list[ast.Name]:
    scope = next(each for each in (*source.ancestors(assignment), source.tree) if isinstance(each, _SCOPES))
    names = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name)
    return [node for node in names if not isinstance(node.ctx, ast.Store)]


def _last_reader(uses: list[ast.Name], assignment: ast.stmt, source: SourceFile) -> ast.stmt | None:
    """None where the variable is read outside the statements that follow, or passes the tensor on."""
    block = _block_of(assignment, source)
    later = block[block.index(assignment) + 1 :]
    last = assignment
    for use in uses:
        around = list(source.ancestors(use))
        reader = next((each for each in later if each in around), None)
        if reader is None or _passes_on(use, around[0]) or isinstance(use.ctx, ast.Del):
            return None
        if any(isinstance(each, _SCOPES) for each in around[: around.index(reader) + 1]):
            return None
        last = max(last, reader, key=lambda each: each.lineno)
    return None if isinstance(last, ast.Return) else last


def _block_of(statement: ast.stmt, source: SourceFile) -> list[ast.stmt]:
    """The statements that run in turn with this one, looking out of `with` blocks."""
    parent = source.parents[statement]
    fields = (value for _, value in ast.iter_fields(parent))
    block = next(each for each in fields if isinstance(each, list) and statement in each)
    if not isinstance(parent, ast.With):
        return block
    outer = _block_of(parent, source)
    return [*block, *outer[outer.index(parent) + 1 :]]


def _passes_on(use: ast.Name, parent: ast.AST) -> bool:
    if isinstance(parent, ast.Call):
        return called_name(parent) in _KEEP_THEIR_ARGUMENT
    if isinstance(parent, ast.Attribute):
        return parent.attr in ("numpy", "data")
    return isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.Yield, ast.Dict))


def _runs_in(op: Op, statement: ast.stmt, frame: Frame) -> bool:
    lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    return any(each.file == frame.file and each.line in lines for each in op.site.frames)


def _last_op_of(op: Op, statement: ast.stmt, frame: Frame, graph: Graph) -> Op:
    """The last op of the run of the statement that `op` is in."""
    while op.index + 1 < len(graph.ops) and _runs_in(following := graph.ops[op.index + 1], statement, frame):
        if following.phase == "backward":
            break
        op = following
    return op
