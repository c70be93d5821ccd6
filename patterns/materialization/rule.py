from collections.abc import Iterator

from torchtidy.graph.regions import describe
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .copies import Copies, Copy, find_copies
from .diagonals import Diagonal, find_diagonals
from .one_hots import OneHot, find_one_hots

_SELECTIONS = {
    "rows": "result = F.embedding(index, table)  # for one_hot @ table",
    "columns": "result = F.embedding(index, layer.weight.T)  # for layer(one_hot); add its bias, if any",
    "totals": "result = x.new_zeros({classes}, x.size(1)).index_add(0, index, x)  # for one_hot.T @ x",
    "entries": "result = x.gather(-1, index.unsqueeze(-1)).squeeze(-1)  # for (one_hot * x).sum(-1)",
}


class NeedlessMaterialization(Pattern):
    """A large tensor of copies or zeros is built only to be broadcast or multiplied.

    ## Why it is slow

    `repeat` and `tile` write out every copy, where broadcasting reads one. A matmul by a diagonal or a
    one-hot spends nearly all of its arithmetic on zeros: n³ operations for n² of work.

    ## Example

    ```python
    distances = (a[:, None].repeat(1, len(b), 1) - b[None].repeat(len(a), 1, 1)).norm(dim=-1)
    scaled = torch.diag(scale) @ matrix
    vectors = F.one_hot(words, len(table)).float() @ table
    ```

    ## Fix

    Broadcast, scale and index.

    ```python
    distances = (a[:, None] - b[None]).norm(dim=-1)
    scaled = scale[:, None] * matrix
    vectors = F.embedding(words, table)
    ```
    """

    slug = "needless-materialization"
    title = "Copies or zeros written out"
    safety = "close"
    fix_pass = "avoid-materialization"
    explains = ("rebuilt-constant",)

    def check(self, run: Run) -> Iterator[Match]:
        graph = run.dataflow()
        yield from map(_of_copies, find_copies(graph))
        yield from map(_of_diagonal, find_diagonals(graph))
        yield from map(_of_one_hot, find_one_hots(graph))


def _of_copies(found: Copies) -> Match:
    largest = max(found.copies, key=lambda copy: (copy.result.nbytes, copy.source.nbytes))
    return Match(
        message=f"`{largest.ops[0].name}` copies a {describe(largest.source)} tensor out to "
        f"{describe(largest.result)} for `{largest.result.users[0].name}`, which would broadcast it.",
        fix="\n".join(dict.fromkeys(map(_expansion, found.copies))),
        ops=found.ops,
        site=largest.ops[0].site,
        count=len(found.copies),
    )


def _expansion(copy: Copy) -> str:
    op = copy.ops[0]
    if op.name in ("contiguous", "clone"):
        return f"x.expand({', '.join(map(str, op.output.shape))})  # without .{op.name}()"
    is_aligned = (1,) * (len(copy.compact) - copy.source.ndim) + copy.source.shape == tuple(copy.compact)
    reshaped = "" if is_aligned else f".reshape({', '.join(map(str, copy.compact))})"
    sizes = (-1 if small == size != 1 else size for small, size in zip(copy.compact, copy.shape, strict=True))
    new = len(copy.shape) - copy.source.ndim if is_aligned else 0
    written = [*copy.shape[:new], *list(sizes)[new:]]
    return f"x{reshaped}.expand({', '.join(map(str, written))})  # for x.{op.name}(...)"


def _of_diagonal(found: Diagonal) -> Match:
    sides = {use.of_rows for use in found.uses}
    if found.entries is None:
        fixes = ["result = x  # for eye @ x"]
    else:
        spellings = {
            True: "v.unsqueeze(-1) * x  # for diag(v) @ x",
            False: "x * v.unsqueeze(-2)  # for x @ diag(v)",
        }
        fixes = [f"result = {spellings[side]}" for side in sorted(sides, reverse=True)]
    product = found.uses[0].op
    return Match(
        message=f"A {describe(found.matrix)} {'identity' if found.entries is None else 'diagonal'} matrix "
        f"is built only for `{product.name}`, which multiplies all of its zeros.",
        fix="\n".join(fixes),
        ops=found.ops,
        site=product.site,
    )


def _of_one_hot(found: OneHot) -> Match:
    fixes = dict.fromkeys(_SELECTIONS[use.form].format(classes=found.classes) for use in found.uses)
    return Match(
        message=f"A {describe(found.matrix)} one-hot tensor is built only to be multiplied, "
        "where indexing serves.",
        fix="\n".join(fixes),
        ops=found.ops,
        site=found.building[-1].site,
        evidence="proven" if found.is_certain else "likely",
    )
