import ast
import os
import re
from collections.abc import Iterator

from torchtidy.costs.work import Work
from torchtidy.estimate.unreplayed import shortening_s
from torchtidy.graph.components import components
from torchtidy.graph.ops import Op, Value
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.source.places import source_lines
from torchtidy.source.search import calls_in_user_files

_PRODUCTS = re.compile(
    r"^(?:linear|bilinear|matmul|\w*mm|einsum|conv\w+|scaled_dot\w+|lstm\w*|gru\w*|cdist)$"
)
_NEEDS_PRECISION = re.compile(
    r"^(?:linalg_(?!(?:vector_|matrix_)?norm|matmul)\w+|cholesky\w*|inverse|pinverse|\w*det|svd|qr|\w+_solve)$"
)
_CONVERSIONS = frozenset(
    {
        "from_numpy",
        "tensor",
        "as_tensor",
        "asarray",
        "DoubleTensor",
        "DataLoader",
    }
)
_NARROWS = re.compile(r"\.(?:float|long|int|bool|half)\(\)|float32|int64")
_LARGE = 2**15  # elements: from here on an elementwise op is bound by memory, and no longer by its overhead
_FEWEST_LARGE_OPS = 3
_SHARE_SAVED = 0.5  # half the bytes, and twice the numbers in each vector instruction


class Float64Compute(Pattern):
    """Heavy ops run in float64 because some data happened to arrive in it.

    ## Why it is slow

    NumPy and pandas make float64 by default, and torch promotes whatever it meets. That doubles the memory
    traffic and halves a CPU's arithmetic. Most GPUs are slower by far more.

    ## Example

    ```python
    features = torch.from_numpy(table)
    model = model.double()  # to make the dtype error go away
    ```

    ## Fix

    Convert the data where it comes in, and leave the model in float32.

    ```python
    features = torch.from_numpy(table).float()
    ```

    Float64 counts as deliberate, and is not reported, where it is the default dtype, where the step casts up
    to it, where the data is created with `dtype=torch.float64`, and where it feeds a solver or a matrix
    decomposition.
    """

    slug = "float64-compute"
    title = "Float64 by accident"
    safety = "changes-training"
    explains = ("no-mixed-precision",)

    def check(self, run: Run) -> Iterator[Match]:
        graph = run.dataflow()
        if run.facts is not None and run.facts.default_dtype == "float64":
            return
        wide = [
            op for op in graph.ops if op.phase in ("forward", "loader") and not op.opaque and _wide_values(op)
        ]
        for ops in components(wide, lambda op: [value.storage for value in _wide_values(op)]):
            if not any(_NEEDS_PRECISION.match(op.name) for op in ops):
                heavy = _heavy_by_accident(ops)
                if any(_PRODUCTS.match(op.name) for op in heavy) or len(heavy) >= _FEWEST_LARGE_OPS:
                    source = min(heavy.values(), key=_precedence)
                    if not _is_asked_for(source):
                        yield _match(run, [op for op in ops if op.phase == "forward"], source)


def _wide_values(op: Op) -> list[Value]:
    return [value for value in (*op.inputs, *op.outputs) if value.dtype == "float64" and value.ndim]


def _heavy_by_accident(ops: list[Op]) -> dict[Op, Op]:
    """The heavy ops whose float64 came from NumPy or from before the step, with the op it entered by."""
    entry: dict[Value, Op] = {}
    heavy = {}
    for op in ops:
        inputs = [value for value in _wide_values(op) if value not in op.outputs]
        entries = [entry[value] for value in inputs if value in entry]
        if any(value.producer is None for value in inputs):
            entries.append(op)
        if not entries:
            continue
        source = min(entries, key=_precedence)
        results = [value for value in op.outputs if value.dtype == "float64"]
        entry.update(dict.fromkeys(results, source))
        is_view = all(any(result.storage == value.storage for value in inputs) for result in results)
        # An accumulator that is kept in float64 is only added to.
        is_large = not is_view and any(value.numel >= _LARGE for value in results)
        if op.phase == "forward" and (_PRODUCTS.match(op.name) or is_large):
            heavy[op] = source
    return heavy


def _precedence(entry: Op) -> tuple[bool, int]:
    """An array that is converted within the step is a surer source than a tensor that was already there."""
    return entry.name != "lift_fresh", entry.index


def _is_asked_for(source: Op) -> bool:
    """Whether the code around makes its data in float64 by name, and takes none in from outside."""
    if source.name == "lift_fresh":
        return False
    takes_in = calls_in_user_files(source.site, lambda name, _: name in _CONVERSIONS, nearby=True)
    return not takes_in and bool(calls_in_user_files(source.site, _creates_float64, nearby=True))


def _match(run: Run, ops: list[Op], source: Op) -> Match:
    weights = {value.object_id for op in ops for value in _wide_values(op) if value.is_parameter}
    fix = ["data = data.float()  # where it is loaded, or astype(np.float32) before that"]
    if weights:
        fix.append("model = model.float()  # in place of .double(), before the optimizer is made")
    match = Match(
        message=f"{len(ops):,} ops run in float64, which {_origin(source)}.",
        fix="\n".join(fix),
        ops=ops,
        site=source.site,
        evidence="likely",
        trial="torchtidy.patterns.float64.trial",
        details=weights,
        basis="half of the time of the float64 ops",
    )
    match.modelled_s = shortening_s(Work.of(run, [match]), _SHARE_SAVED)
    return match


def _origin(source: Op) -> str:
    if source.name == "lift_fresh":
        return "comes in with the array that is converted here"
    calls = dict.fromkeys(calls_in_user_files(source.site, _may_make_float64, nearby=True))
    lines = [at for at in calls if not _NARROWS.search(source_lines(at.file)[at.line - 1])]
    hint = ", ".join(f"{os.path.basename(at.file)}:{at.line}" for at in lines[:3])
    return "comes in here with tensors that were made before the step" + (f" (see {hint})" if hint else "")


def _names_float64(call: ast.Call) -> bool:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(getattr(argument, "attr", None) in ("float64", "double") for argument in arguments)


def _creates_float64(name: str, call: ast.Call) -> bool:
    is_torchs = getattr(getattr(call.func, "value", None), "id", None) == "torch"
    return is_torchs and _names_float64(call)


def _may_make_float64(name: str, call: ast.Call) -> bool:
    return _names_float64(call) or name in ("double", "DoubleTensor", "from_numpy", "as_tensor", "tensor")
