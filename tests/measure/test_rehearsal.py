"""No made-up value may reach a kernel that would assert on it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torchtidy
from tests import simulated_gpu
from tests.support.live import findings, profiled
from torchtidy.estimate.agreement import Disagreement, agreement
from torchtidy.measure import rehearsal
from torchtidy.measure.harness import Harness
from torchtidy.measure.rehearsal import InvalidStandIns, rehearse
from torchtidy.measure.sandbox import sandbox


class Launches(TorchDispatchMode):
    """Beneath a rehearsal, it sees what reaches the device."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(getattr(given, "is_cuda", False) for given in args):
            self.launched.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.fixture
def cpu_as_device(monkeypatch):
    monkeypatch.setattr(rehearsal, "_can_assert", lambda device: True)
    monkeypatch.setattr(rehearsal, "_is_on_device", lambda tensor: not tensor.is_meta)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("gather", lambda x, bad: x.gather(0, bad)),
        ("index", lambda x, bad: x[bad]),
        ("take", lambda x, bad: x.take(bad)),
        ("scatter_add_", lambda x, bad: x.scatter_add_(0, bad, x)),
        ("embedding", lambda x, bad: F.embedding(bad, x[:, None])),
        ("nll_loss_forward", lambda x, bad: F.nll_loss(x[None], bad)),
        ("binary_cross_entropy", lambda x, bad: F.binary_cross_entropy(x, x)),
        ("multinomial", lambda x, bad: x.multinomial(1)),
        ("bernoulli", lambda x, bad: torch.bernoulli(x)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_never_launched(kernel, call):
    x, bad = torch.tensor([-2.0, 3.0]).half().cuda(), torch.tensor([7]).cuda()
    with sandbox("cuda"), Launches() as seen, pytest.raises(InvalidStandIns):
        rehearse([lambda: call(x, bad)], "cuda")
    assert seen.launched and kernel not in seen.launched


def test_an_index_that_each_run_advances_stays_where_it_was_rehearsed(cpu_as_device):
    table, position, total = torch.arange(5.0), torch.zeros(1, dtype=torch.long), torch.zeros(1)

    def step():
        position.add_(1)
        total.add_(1)
        return table[position * 1].item()

    with sandbox("cpu"):
        safe = rehearse([step], "cpu")(step)
        assert {safe() for _ in range(10)} == {3.0}
    assert total.item() == 13  # nothing rehearsed depends on it, so it is not put back


def test_a_random_index_is_the_one_that_was_rehearsed(cpu_as_device):
    table = torch.arange(1000.0)

    def step():
        return table[(torch.rand(1) * 1000).long()].item()

    with sandbox("cpu"):
        safe = rehearse([step], "cpu")(step)
        assert len({safe() for _ in range(5)}) == 1


def test_fresh_memory_is_no_index(cpu_as_device):
    with sandbox("cpu"), pytest.raises(InvalidStandIns):
        rehearse([lambda: torch.ones(4)[torch.zeros(1).new_empty(3, dtype=torch.long)]], "cpu")


def test_an_optimizer_is_timed_as_it_is(cpu_as_device):
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    step = torch.optim.Adam([weight]).step
    with sandbox("cpu"):
        assert rehearse([step], "cpu")(step) is step


def loops(device):
    scores = torch.randn(16, 8, device=device, requires_grad=True)
    labels, targets = torch.randint(1, 9, (16,)).to(device), torch.rand(16, 8).to(device)
    return {
        "labels from one": lambda i: F.cross_entropy(scores[i : i + 1], labels[i : i + 1] - 1),
        "probabilities": lambda i: F.binary_cross_entropy(scores[i].sigmoid(), targets[i]),
        "float indices": lambda i: scores[i].gather(0, (targets[i] * 7).long()).sum(),
        "far from zero": lambda i: scores[i].gather(0, labels[i : i + 1] + 99 - offset).sum(),
    }, (offset := torch.full((1,), 100).to(device))


@pytest.mark.parametrize("name", ["labels from one", "probabilities", "float indices"])
def test_values_are_found_for_ops_with_preconditions(name, cpu_as_device):
    loss = loops("cpu")[0][name]
    (found,) = findings(lambda: sum(map(loss, range(16))).backward(), True, select="for-loop-indexing")
    assert found.estimate == "measured", (found.basis, found.pass_note)


def test_without_valid_values_the_finding_keeps_its_bound_and_its_benchmark(cpu_as_device):
    loss = loops("cpu")[0]["far from zero"]
    report = profiled(lambda: sum(map(loss, range(16))).backward(), select="for-loop-indexing").report()
    (found,) = report.findings
    assert found.estimate != "measured" and "no stand-in values suit" in found.pass_note
    assert not [warning for warning in report.warnings if "replay" in warning]
    (result,) = torchtidy.bench(found.fix_pass, shapes=found.subgraph).results
    assert result.note.startswith("not run: no stand-in values suit")


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("spare_mib", "fits"), [(12, False), (2000, True)])
def test_replay_beside_a_full_card_leaves_its_memory_as_it_was(monkeypatch, spare_mib, fits):
    weight = torch.randn(4096, 2048, device="cuda", requires_grad=True)

    def step():
        weight.grad = None
        torch.cat((weight * 2).split(64, dim=1), dim=1).sin().sum().backward()

    prof = profiled(step, select="split-cat", threshold=0)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    monkeypatch.setenv("SIMULATED_GPU_MEMORY_MIB", str((total - free) // 2**20 + spare_mib))
    held, launched = (
        (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()),
        simulated_gpu.kernels_launched(),
    )
    found = prof.report().findings
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == held
    assert (simulated_gpu.kernels_launched() > launched) == fits
    assert fits or "MiB are free" in found[0].basis


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_check_allows_for_tf32_only_where_it_is_on(device):
    if device == "cpu" and not hasattr(torch.backends.mkldnn, "matmul"):
        pytest.skip("this torch has no such setting for the CPU")
    harness = Harness([torch.randn(64, 64)], device, gets_gradient=False)

    def ten_bits(x):
        return x.half().float()

    with pytest.raises(Disagreement):
        agreement(lambda x: x * 1, ten_bits, harness)
    torch.set_float32_matmul_precision("high")
    try:
        assert agreement(lambda x: x * 1, ten_bits, harness) == "rounding"
        with pytest.raises(Disagreement):
            agreement(lambda x: x * 1, lambda x: x * 1.05, harness)
    finally:
        torch.set_float32_matmul_precision("highest")
