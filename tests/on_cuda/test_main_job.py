"""`torchtidy run` on scripts that train on CUDA: kernels, a verdict, and findings at their lines."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.soundness import problems
from tests.support.scripts import script_folder  # noqa: F401
from torchtidy import Report
from torchtidy.cli import main

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("script_folder")]

DEMO = Path(__file__).parents[2] / "examples" / "train_demo.py"
GPT2 = """\
import torch
from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=1024, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).cuda().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = torch.utils.data.DataLoader(torch.randint(1024, (14 * 32, 64)), batch_size=32)
for tokens in loader:
    tokens = tokens.cuda()
    offsets = torch.zeros(32, 64, 1024).to("cuda")
    logits = model(input_ids=tokens).logits + offsets
    logits = torch.cat(logits.split(16, dim=-1), dim=-1)
    means = [logits[:, position].tanh() for position in range(64)]
    torch.stack(means, dim=1).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def findings_of(script, *arguments):
    """By slug and the text of their line, once the report has shown itself to be the device's."""
    outputs = ["-o", "report.json", "-o", "report.html", "-o", "report.md"]
    assert main(["run", "--steps", "12", "--threshold", "0", *outputs, str(script), *arguments]) == 0
    report = json.loads(Path("report.json").read_text())
    assert problems(Report.load("report.json")) == []
    assert torch.cuda.get_device_name() in Path("report.md").read_text()
    assert report["breakdown"]["idle_s"]
    return {
        (found["pattern"], Path(found["file"]).read_text().splitlines()[found["line"] - 1].strip()): found
        for found in report["findings"] + report["minor"]
        if found["file"]
    }


def assert_linked(findings, slug, code, fix_pass):
    (found,) = (it for (pattern, line), it in findings.items() if pattern == slug and code in line)
    assert found["fix_pass"] == fix_pass
    assert found["benchmark"]["on_cuda"] and f"bench {fix_pass} --device cuda" in found["bench_command"]
    for page in ("report.html", "report.md"):
        text = Path(page).read_text()
        for anchor in (f"pass-{fix_pass}", f"bench-{fix_pass}"):
            assert f"#{anchor}" in text and f'id="{anchor}"' in text


def test_the_demo():
    findings = findings_of(DEMO, "--device", "cuda")
    assert_linked(findings, "for-loop-indexing", "[:, moment]", "vectorize-loop")
    assert_linked(findings, "split-cat", "per_sensor", "split-cat")


def test_gpt2_with_the_three_headline_patterns():
    Path("train.py").write_text(GPT2)
    findings = findings_of("train.py")
    assert_linked(findings, "extra-cuda-copy", "offsets = ", "create-on-device")
    assert_linked(findings, "split-cat", "logits.split", "split-cat")
    assert_linked(findings, "for-loop-indexing", "[:, position]", "vectorize-loop")
    assert any(slug == "hand-written-kernel" and "tanh" in line for slug, line in findings)
