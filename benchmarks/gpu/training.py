"""Checks that profile a training run: distributed, in CUDA graphs, and on a card that is nearly full."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import torchtidy
from benchmarks.gpu.soundness import problems, verdict_of
from torchtidy.report.report import Report

Rows = Iterator[dict[str, Any]]
_STEPS = 16
_FULLNESS = 0.9


def on_one_rank(kind: str) -> Rows:
    from torch.distributed.fsdp import fully_shard

    def sharded(model: nn.Sequential) -> nn.Module:
        for part in (model[0], model[2], model):
            fully_shard(part)
        return model

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield _profiled(sharded if kind == "fsdp2" else nn.parallel.DistributedDataParallel)[0]
    finally:
        dist.destroy_process_group()


def with_cuda_graphs() -> Rows:
    row, trace = _profiled(lambda model: torch.compile(model, mode="reduce-overhead"))
    row["graph_launches"] = len(trace.named("cudaGraphLaunch"))
    row["problems"] += [] if row["graph_launches"] else ["no CUDA graph was replayed"]
    yield row


def _profiled(prepare: Callable[[nn.Sequential], Any]) -> tuple[dict[str, Any], Any]:
    """The figures and the trace of a profiled run, whose losses must be those of a plain one."""
    expected = _losses(prepare)
    with torchtidy.profile() as prof:
        losses = _losses(prepare)
    report, trace = prof.report(budget_s=2), prof.run().trace
    changed = [] if losses == expected else ["the losses differ from those of a plain run"]
    return _figures(report) | {"problems": problems(report, trace) + changed}, trace


def _losses(prepare: Callable[[nn.Sequential], Any]) -> list[float]:
    torch.manual_seed(0)
    model = prepare(nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(_STEPS):
        loss = model(torch.randn(2048, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def trainer_on_a_full_card() -> Rows:
    from torchtidy.integrations.transformers import TorchtidyCallback

    expected = _train_gpt2()
    # The allocator keeps what that run needed, so the next runs with the card this full.
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(max(int(free - (1 - _FULLNESS) * total), 0), dtype=torch.uint8, device="cuda")
    fullness = 1 - torch.cuda.mem_get_info()[0] / total
    callback = TorchtidyCallback(show=False)
    loss = _train_gpt2(callback)
    del ballast
    assert callback.report is not None, "the callback made no report"
    found = problems(callback.report)
    if abs(loss - expected) > 1e-3 * expected:  # some backward kernels add in no fixed order
        found.append("the loss differs from that of a plain run")
    if fullness < _FULLNESS - 0.01:
        found.append("the card was not filled")
    figures = {"fullness": fullness, "loss": loss, "plain_loss": expected}
    yield _figures(callback.report) | figures | {"problems": found}


def _train_gpt2(*callbacks: Any) -> float:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_embd=512, n_head=8, vocab_size=8192, bos_token_id=0, eos_token_id=0)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(8192, (16 * _STEPS, 256))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(
            folder, max_steps=_STEPS, per_device_train_batch_size=16, fp16=True, **quiet
        )
        trainer = Trainer(
            GPT2LMHeadModel(config), arguments, train_dataset=samples, callbacks=list(callbacks)
        )
        result = trainer.train()
    assert result.global_step == _STEPS, f"training ended after {result.global_step} steps"
    return float(result.training_loss)


def _figures(report: Report) -> dict[str, Any]:
    return {
        "kernels": report.kernels,
        "step_ms": report.step_time_s * 1e3,
        "verdict": verdict_of(report),
        "findings": [f"{finding.pattern} ({finding.estimate})" for finding in report.findings],
        "warnings": report.warnings,
    }
