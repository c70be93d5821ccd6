"""What `torchtidy run` takes for a script's steps, where it stops, and the ranks that it follows."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.scripts import TRAINING, run, script_folder, slugs_in  # noqa: F401

pytestmark = pytest.mark.usefixtures("script_folder")

ROUND_TRIP = "torch.cat(x.chunk(8, dim=1), dim=1).tanh()"


@pytest.fixture(autouse=True)
def no_optimizers_of_other_tests(monkeypatch):
    import torch

    from torchtidy.capture import heap, stopping

    earlier = heap.instances_of(torch.optim.Optimizer)
    monkeypatch.setattr(stopping, "instances_of", lambda kind: [*{*heap.instances_of(kind)} - {*earlier}])


def report_on(text, *options):
    Path("train.py").write_text("import torch\nx, done = torch.ones(8, 64), []\n" + textwrap.dedent(text))
    assert run(*options, "-o", "out.json", "train.py") == 0
    return json.loads(Path("out.json").read_text()), len(sys.modules["__main__"].done)


@pytest.mark.parametrize(
    ("optimizer", "most"),
    [("if False: torch.optim.AdamW([])", 13), ("unused = torch.optim.SGD([net.weight])", 32)],
)
def test_updates_by_hand_are_steps(optimizer, most):
    script = f"""
    net = torch.nn.Linear(64, 64)
    {optimizer}
    for _ in range(2000):
        net.zero_grad()
        net(x).sum().backward()
        net.weight.data -= net.weight.grad
        done.append(1)
    """
    report, done = report_on(script, "--steps", "12")
    assert 12 <= done <= most
    assert report["steps"] == 3


def test_a_long_accumulation_is_one_step():
    script = """
    net = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(net.parameters())
    for index in range(1, 2000):
        net(x).sum().backward()
        done.append(1)
        if index % 40 == 0:
            optimizer.step()
            optimizer.zero_grad()
    """
    assert report_on(script, "--steps", "3")[1] == 120


PLAIN = {
    "for": f"for _ in range(500):\n    {ROUND_TRIP}\n    done.append(1)\nprint(x.sum())",
    "while": f"while len(done) < 500:\n    {ROUND_TRIP}\n    done.append(1)\n    continue",
    "main": f"def work():\n    {ROUND_TRIP}\ndef main():\n    for _ in range(500):\n        work()\n"
    "        done.append(1)\nif __name__ == '__main__':\n    main()",
    "after Python": f"for n in range(50): str(n)\nfor _ in range(500): {ROUND_TRIP}; done.append(1)",
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_loop_has_steps(name):
    report, done = report_on(PLAIN[name], "--steps", "12")
    assert (done, report["steps"]) == (12, 3)
    (finding,) = [it for it in report["findings"] + report["minor"] if it["pattern"] == "split-cat"]
    assert finding["count"] == 1
    assert "torch.cat" in next(
        line["text"] for line in finding["source"] if line["number"] == finding["line"]
    )


def test_the_longest_of_several_plain_loops_is_reported():
    script = f"""
    import time
    for _ in range(15): x.sin()
    for _ in range(30):
        {ROUND_TRIP}
        time.sleep(0.01)
    for row in x: done.append(row.cos())
    """
    report, done = report_on(script)
    assert (done, report["steps"]) == (8, 3)
    assert "split-cat" in slugs_in(report)


@pytest.mark.parametrize(
    "work",
    [
        f"{TRAINING}for _ in range(100): step(); done.append(1)",
        "net = torch.nn.Linear(64, 64)\nfor _ in range(100): net(x); done.append(1)",
        "net = torch.nn.Linear(64, 64)\n[(net(x), done.append(1)) for _ in range(100)]",
    ],
)
def test_a_loop_that_prepares_data_does_not_use_up_the_steps(work):
    report, done = report_on(f"for _ in range(40): x.sin()\n{work}", "--steps", "12")
    assert 11 <= done <= 13
    assert any("linear" in (row["name"] or "") for row in report["profile"]["ops"])


def test_functions_that_may_be_compiled_stay_as_they_are():
    script = """
    def body(x):
        for _ in range(3): x = x.sin()
        return x
    done += body.__code__.co_names
    for _ in range(4): body(x)
    """
    assert report_on(script)[1] == len(["range", "sin"])


def test_steps_waits_for_a_rollout_to_come_again():
    script = """
    import time
    net = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    for _ in range(50):
        with torch.no_grad():
            buffer = torch.empty(0, 64)
            for _ in range(60):
                buffer = torch.cat([buffer, net(x)])
            time.sleep(0.4)
        done.append(1)
        for _ in range(16):
            net(buffer[:8]).sum().backward()
            optimizer.step()
    """
    report, done = report_on(script, "--steps", "12")
    assert done < 10
    assert report["loop"]["period"] == 16
    assert report["loop"]["recurring_s"] > 0.02
    assert "growing-cat" in slugs_in(report)


RANKS = f"""
import os, subprocess, sys, torch
import torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    try:
        for done in range(1, 1000):
            x = model(torch.ones(8, 64))
            {ROUND_TRIP}.sum().backward()
            optimizer.step()
    finally:
        open(f"done{{rank}}", "w").write(str(done))

if __name__ == "__main__":
"""
LAUNCHES = {
    "spawn": "mp.spawn(train, nprocs=2)\nraise AssertionError",
    "fork": "ranks = [mp.get_context('fork').Process(target=train, args=(rank,)) for rank in range(2)]\n"
    "[rank.start() for rank in ranks], [rank.join() for rank in ranks]\nraise AssertionError",
    "as Lightning does": "if 'LOCAL_RANK' not in os.environ:\n"
    "    subprocess.Popen([sys.executable, __file__], env=os.environ | {'LOCAL_RANK': '1'})\n"
    "train(int(os.environ.get('LOCAL_RANK', 0)))",
}


@pytest.mark.slow
@pytest.mark.parametrize("launch", LAUNCHES)
def test_ranks_that_the_script_starts_are_followed_and_stop_together(launch, tmp_path):
    Path("train.py").write_text(RANKS + textwrap.indent(LAUNCHES[launch], "    "))
    command = [sys.executable, "-m", "torchtidy", "run", "--steps", "12", "--no-benchmark", "-o", "out.json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [*command, "train.py"], capture_output=True, text=True, env=environment, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert [Path(f"done{rank}").read_text() for rank in range(2)] == ["12", "12"]
    report = json.loads(Path("out.json").read_text())
    assert ([row["rank"] for row in report["ranks"]], report["incomplete"]) == ([0, 1], None)
    assert [it["ranks"] for it in report["findings"] + report["minor"] if it["pattern"] == "split-cat"] == [
        [0, 1]
    ]
    assert list(tmp_path.glob("torchtidy*")) == []


@pytest.mark.simulated_gpu
def test_a_script_may_choose_its_gpu_after_importing_torch():
    script = """
    import os, torch
    from tests import simulated_gpu
    torch.manual_seed(0)
    for name, value in {"A": "1", "B": "2", "CUDA_VISIBLE_DEVICES": "0"}.items():
        os.environ[name] = value
    assert not simulated_gpu.driver_has_started()
    net, x = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    for _ in range(12):
        net(x)
    """
    Path("train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torchtidy", "run", "--no-benchmark", "-o", "out.json", "train.py"]
    root = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": root})
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("out.json").read_text())["kernels"]
