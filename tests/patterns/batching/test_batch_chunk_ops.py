import pytest
import torch
import torch.nn.functional as F

from tests.support.loops import assert_batched, randn, rewritten
from tests.support.printed import assert_printed_code_agrees

CHUNKED = {
    "split": lambda x, w: torch.cat([F.layer_norm(part, (4,)).tanh() for part in x.split(4, 1)], 1),
    "chunk": lambda x, w: torch.stack([part.softmax(-1) @ w for part in torch.chunk(x, 6, dim=-1)], 1),
    "first dim": lambda x, w: torch.vstack([part.sum(0).sigmoid() for part in x.tensor_split(3)]),
    "summed": lambda x, w: sum((part @ w).square().mean() for part in x.hsplit(6)),
    "a smaller last piece": lambda x, w: torch.cat([F.normalize(part) for part in x.split(5, 1)], 1),
    "two splits": lambda x, w: torch.cat(
        [a * b for a, b in zip(x.split(4, 1), x.exp().chunk(6, 1), strict=True)]
    ),
    "some pieces": lambda x, w: torch.cat([F.gelu(part) for part in x.split(4, 1)[1:5]], 1),
    "listed": lambda x, w: [F.linear(part, w).relu() for part in x.sin().split(4, 1)],
}


@pytest.mark.parametrize("name", CHUNKED)
def test_chunks_are_batched(name):
    assert_batched(CHUNKED[name], randn(6, 24), randn(4, 4), by="batch-chunk-ops")
    assert_printed_code_agrees(CHUNKED[name], randn(6, 24), randn(4, 4))


def test_chunks_of_the_last_dim_are_neither_copied_nor_moved():
    result = assert_batched(CHUNKED["split"], randn(6, 24, grad=False), randn(4, 4), by="batch-chunk-ops")
    calls = [node.name for node in result.graph_module.graph.nodes if node.op.startswith("call")]
    assert calls == ["unflatten", "layer_norm", "tanh", "flatten"]


def test_pieces_with_ops_of_their_own_are_left_alone():
    def gates(x):
        a, b, c, d = x.chunk(4, 1)
        return torch.cat([a.sigmoid(), b.tanh(), c.relu(), d.exp()], 1)

    assert not rewritten(gates, randn(6, 24)).applied


def test_a_piece_that_is_changed_first_is_read_as_changed():
    def changed(x):
        parts, out = x.split(4, 1), []
        for part in parts:
            out.append(part.exp())
            parts[-1].mul_(2)
        return torch.cat(out, 1)

    assert "may change a tensor" in str(rewritten(changed, randn(6, 24, grad=False)).declined)
