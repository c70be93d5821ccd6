"""What the graph of a recorded step says."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.live import profiled
from torchtidy.graph.ops import UnknownNumber
from torchtidy.graph.recording.events import align
from torchtidy.graph.schema import parse_schema


def graph_of(step):
    return profiled(step, steps=4).run().graph


def text_of(op):
    return linecache.getline(*op.site.statement[:2]).strip()


def test_ops_have_their_line_module_and_phase():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        hidden = model(torch.ones(2, 4))
        row = hidden[1]
        (row @ row).backward()
        optimizer.step()

    graph = graph_of(step)
    linear, tanh, select, matmul = graph.named("linear", "tanh", "select", "matmul")
    assert [text_of(select), text_of(matmul)] == ["row = hidden[1]", "(row @ row).backward()"]
    assert [linear.site.module, tanh.site.module, select.site.module] == ["0", "1.0", ""]
    assert [node.name for node in select.backward] == ["SelectBackward0"]
    assert select.backward[0].site == select.site
    weight = linear.args["weight"]
    assert (weight.name, weight.is_parameter, weight.requires_grad) == ("0.weight", True, True)
    update = graph.named("add_")[0]
    assert (update.phase, update.grad_enabled, update.writes) == ("optimizer", False, (weight,))
    assert update.args["other"].gradient_of == id(model[0].weight)


def test_pieces_keep_their_identity_and_offsets():
    x = torch.ones(2, 6)

    def step():
        first, second = x.chunk(2, dim=1)
        return torch.cat([second, first], dim=1)

    chunk, cat = graph_of(step).ops
    assert cat.args == {"tensors": [*chunk.outputs[::-1]], "dim": 1}
    assert [piece.offset for piece in chunk.outputs] == [0, 3]
    assert {piece.storage for piece in chunk.outputs} == {chunk.args["self"].storage} != {cat.output.storage}


def test_memory_that_is_used_again_is_another_value():
    def step():
        for _ in range(20):
            torch.ones(8).sin()

    graph = graph_of(step)
    assert len({op.output.storage for op in graph.ops}) == 40
    assert [op.args["self"] for op in graph.named("sin")] == [op.output for op in graph.named("ones")]


def test_a_tensor_index_is_an_edge_and_a_counter_is_not():
    x, labels = torch.ones(4, 2), torch.tensor([2, 0, 3, 1])

    def step():
        for index in range(4):
            x[labels[index]]

    selects = graph_of(step).named("select")
    assert [op.args["index"] for op in selects[::2]] == [0, 1, 2, 3]
    assert [op.args["index"].producer.args["self"].producer for op in selects[1::2]] == selects[::2]


def test_python_numbers_are_recovered_without_running_any_code():
    class Settings:
        reads = 0
        scale = 0.25

        @property
        def shift(self):
            Settings.reads += 1
            return 3.0

    x, settings = torch.ones(2, 4), Settings()

    def step():
        y = x * settings.scale / x.size(-1)
        y = F.layer_norm(y, (4,), eps=1e-9)
        return y + settings.shift

    mul, div, norm, add = graph_of(step).ops
    assert (mul.args["other"], div.args["other"], norm.args["eps"]) == (0.25, 4, 1e-9)
    assert isinstance(add.args["other"], UnknownNumber)
    assert Settings.reads == 4


def test_modes_devices_and_randomness_are_recorded():
    x = torch.ones(2, 2)

    def step():
        with torch.autocast("cpu"), torch.no_grad():
            x @ x
        F.dropout(x, 0.5)
        torch.zeros(2, dtype=torch.int16).to("meta")

    matmul, dropout, zeros, to = graph_of(step).ops
    assert (matmul.autocast, matmul.grad_enabled, matmul.output.dtype) == ("bfloat16", False, "bfloat16")
    assert (dropout.autocast, dropout.random, zeros.random) == (None, True, False)
    assert (zeros.args["dtype"], to.args["self"], to.output.device) == ("int16", zeros.output, "meta")


def test_a_custom_function_is_one_opaque_op():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin().cos())
        backward = staticmethod(lambda ctx, gradient: gradient)

    x = torch.ones(2, requires_grad=True)
    graph = graph_of(lambda: Doubled.apply(x).sum().backward())
    custom, total = graph.ops[:2]
    assert (custom.name, custom.opaque, total.args["self"].producer) == ("Doubled", True, custom)
    assert [node.name for node in custom.backward] == ["DoubledBackward"]


def test_a_plain_leaf_is_a_parameter_and_its_gradient_keeps_its_storage():
    weight = torch.ones(4, requires_grad=True)

    def step():
        weight.sum().backward()
        weight.grad.data.zero_()

    total, zero = graph_of(step).named("sum", "zero_")
    assert total.args["self"].object_id == zero.args["self"].gradient_of == id(weight)


def test_every_schema_of_torch_is_read_as_torch_reads_it():
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            read = [(it.name, it.written) for it in parse_schema(str(schema)).arguments]
            assert read == [
                (it.name, bool(it.alias_info and it.alias_info.is_write)) for it in schema.arguments
            ]


@pytest.mark.parametrize(
    ("left", "right", "common"),
    [
        ("abcdefgh", "abXYcdefgh", "abcdefgh"),
        ("XYabcdefgh", "abcdefgh", "abcdefgh"),
        ("abcdXefgh", "abcdYefgh", "abcdefgh"),
        ("abc", "xyz", ""),
    ],
)
def test_calls_are_aligned_past_what_only_one_side_has(left, right, common):
    pairs = list(align(left, right))
    assert "".join(left[i] for i, _ in pairs) == "".join(right[j] for _, j in pairs) == common
