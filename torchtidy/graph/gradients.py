"""Parameters' gradients in a recorded step, and the autograd work that leads to none."""

from collections.abc import Collection, Iterable

from torchtidy.graph.ops import Graph, Op, Value


def gradients(graph: Graph) -> dict[int, Value]:
    """The parameters' gradients that the step touches, by their storage."""
    values = (*graph.inputs, *(value for op in graph.ops for value in op.outputs))
    return {value.storage: value for value in reversed(values) if value.gradient_of is not None}


def parameter_ids(graph: Graph, ops: Iterable[Op]) -> set[int]:
    """The `object_id` of each parameter that these ops read, through `.data` or a view too."""
    storages = {value.storage: value for op in ops for value in op.inputs}
    aliases = (alias for value in storages.values() for alias in graph.aliases(value))
    return {alias.object_id for alias in aliases if alias.object_id is not None}


def is_tracked(op: Op) -> bool:
    """Whether autograd recorded the op."""
    return op.phase == "forward" and op.grad_enabled and any(value.requires_grad for value in op.outputs)


def never_differentiated(graph: Graph) -> list[Op]:
    """The ops that autograd recorded, although no backward pass of this step came through them."""
    needed: set[Op] = set()
    for op in reversed(graph.ops):
        # A write through a view reaches the readers of its base, which dataflow alone does not show.
        reached = (alias for value in op.writes for alias in graph.aliases(value))
        readers = (user for value in (*op.outputs, *reached) for user in value.users)
        if is_tracked(op) and (op.backward or any(user in needed for user in readers)):
            needed.add(op)
    return [op for op in graph.ops if is_tracked(op) and op not in needed]


def learning_parameters(graph: Graph) -> list[Value]:
    """Those that a backward pass of this step reached."""
    idle = set(graph.shared(never_differentiated))
    return [
        value
        for value in graph.inputs
        if value.is_parameter and value.requires_grad
        if any(is_tracked(op) and op not in idle for op in value.users)
    ]


def accumulations(graph: Graph) -> list[Op]:
    """The nodes at which a gradient arrives at a leaf."""
    return [op for op in graph.ops if op.phase == "backward" and op.name.endswith("AccumulateGrad")]


def lighter_if_frozen(graph: Graph, frozen: Collection[int]) -> list[Op]:
    """The ops whose backward would shrink or vanish if the tensors on these storages needed no gradient."""
    freed: set[Value] = set()
    lighter = []
    for op in filter(is_tracked, graph.ops):
        spared = [value in freed or value.storage in frozen for value in op.inputs if value.requires_grad]
        if any(spared):
            lighter.append(op)
            if all(spared):
                freed.update(op.outputs)
    return lighter
