"""A folder of ranks gives one report, whatever else is in it and wherever it is read."""

import asyncio
import gzip
import json
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest

import torchtidy
from tests.support.jobs import play, save, slow_loader
from torchtidy import cli
from torchtidy.errors import TorchtidyError
from torchtidy.pipeline import workers
from torchtidy.pipeline.ranks import files as ranks


@pytest.fixture
def analyze(monkeypatch):
    """Without the pool, which has tests of its own."""
    monkeypatch.setattr(ranks, "map_on_processes", map)
    return lambda source: torchtidy.analyze(source).to_dict()


@pytest.fixture
def job(tmp_path):
    return save(play(slow_loader({2})), tmp_path / "job")


def numbers(report):
    return [row["rank"] for row in report["ranks"]]


def of(pattern, findings):
    return [finding for finding in findings if finding["pattern"] == pattern]


def warned(report, *words):
    return any(all(word in warning for word in words) for warning in report["warnings"])


def loading(on):
    def extra(builder, rank, step):
        if rank in on:
            with builder.span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
                builder.python(6000)
        else:
            builder.op("aten::conv2d", kernel="conv", device_us=6000)

    return extra


def test_a_finding_of_every_rank_appears_once_and_is_not_added_up(tmp_path, analyze):
    folder = save(play(loading(on={0, 1, 2, 3})), tmp_path)
    merged, alone = analyze(folder), analyze(folder / "rank0.json")
    [finding], [own] = (of("sync-dataloader", report["findings"]) for report in (merged, alone))
    assert (finding["ranks"], finding["saving_s"]) == ([0, 1, 2, 3], own["saving_s"])
    assert (merged["steps"], merged["kernels"]) == (4, 4 * alone["kernels"])
    assert (merged["step_time_s"], merged["source"]) == (alone["step_time_s"], str(folder))


def test_a_fix_on_one_rank_saves_nothing_while_the_others_are_as_slow(tmp_path, analyze):
    report = analyze(save(play(loading(on={1})), tmp_path))
    assert not of("sync-dataloader", report["findings"])
    assert of("sync-dataloader", report["minor"])[0]["ranks"] == [1]


def test_a_merged_report_can_be_saved_and_loaded(tmp_path, job, analyze):
    report = torchtidy.analyze(job)
    for suffix in ("html", "md", "sarif", "json"):
        report.save(job / f"merged.{suffix}")
        assert "straggler" in (job / f"merged.{suffix}").read_text(encoding="utf-8")
    assert torchtidy.Report.load(job / "merged.json").to_dict() == report.to_dict() == analyze(job)


@pytest.mark.parametrize("content", [b"", b"\0" * 99, b"Segmentation fault", b"\x1f\x8b\x08", b'{"lr": 1}'])
def test_one_bad_file_is_named_and_the_rest_go_on(job, analyze, content):
    (job / "rank1.json").write_bytes(content)
    report = analyze(job)
    assert numbers(report) == [0, 2, 3] and of("straggler", report["findings"])[0]["ranks"] == [2]
    assert warned(report, "Left out", "rank1.json") and warned(report, "3 of the job's 4 ranks", "Missing: 1")


def test_a_rank_that_was_cut_off_is_named_and_kept(job, analyze):
    text = (job / "rank3.json").read_text()
    (job / "rank3.json").unlink()
    (job / "rank3.json.tmp").write_text(text[: len(text) * 3 // 4])
    report = analyze(job)
    assert numbers(report) == [0, 1, 2, 3] and warned(report, "rank3.json.tmp: The file is cut off")
    assert of("straggler", report["findings"])[0]["ranks"] == [2]


def test_a_tensorboard_folder_with_its_other_files(tmp_path, job, analyze):
    logs = tmp_path / "logs"
    save(play(slow_loader({2})), logs / "run1", "host_90{}.1700000000.pt.trace.json.gz")
    (logs / "events.out.tfevents.1700000000.host.1.0").write_bytes(b"\x18" + bytes(20) + b"brain.Event:2")
    (logs / "hparams.yaml").write_text("lr: 0.1")
    (logs / "config.json").write_text('{"lr": 0.1}')
    (logs / "metrics.csv.gz").write_bytes(gzip.compress(b"step,loss\n"))
    (logs / "run1" / "model.pt").write_bytes(b"PK\x03\x04")
    assert analyze(logs) == {**analyze(job), "source": str(logs)}


@pytest.mark.parametrize("header", [{}, {"distributedInfo": None}], ids=["with ranks", "without"])
def test_the_stretches_of_a_repeating_schedule_are_one_rank(tmp_path, analyze, header):
    for stretch in (1, 2):
        builders = play(slow_loader({1}), ranks=2, steps=2)
        for builder in builders:
            builder.header |= header
        for event in (event for builder in builders for event in builder.events):
            event["name"] = event["name"].replace("ProfilerStep#", f"ProfilerStep#{stretch}")
            event["ts"] += stretch * 1e6
        save(builders, tmp_path, f"host_{{}}.{stretch}.pt.trace.json")
    report = analyze(tmp_path)
    assert (numbers(report), report["steps"], warned(report, "left out")) == ([0, 1], 4, False)
    assert "4 of 4 collectives" in of("straggler", report["findings"])[0]["message"]


@pytest.mark.parametrize("lost", [None, "new3.json", "old3.json"])
def test_of_two_runs_in_one_folder_only_the_later_is_used(tmp_path, analyze, lost):
    for name, late, base_ns in (("old", 0, 10**18), ("new", 1, 2 * 10**18)):
        builders = play(slow_loader({late}))
        for builder in builders:
            builder.header["baseTimeNanoseconds"] = base_ns
        save(builders, tmp_path, name + "{}.json")
    if lost:
        (tmp_path / lost).unlink()
    report = analyze(tmp_path)
    assert numbers(report) == ([0, 1, 2] if lost == "new3.json" else [0, 1, 2, 3])
    assert of("straggler", report["findings"])[0]["ranks"] == [1]
    assert warned(report, "left out: old0.json, old1.json")


def test_ranks_in_folders_of_their_own(tmp_path, analyze):
    for rank, builder in enumerate(play(slow_loader({1}))):
        del builder.header["distributedInfo"]
        save([builder], tmp_path / f"rank{rank}", "trace.json")
    cut = tmp_path / "rank2" / "trace.json"
    cut.write_text(cut.read_text()[:-9])
    report = analyze(tmp_path)
    assert of("straggler", report["findings"])[0]["ranks"] == [1]
    assert warned(report, os.path.join("rank2", "trace.json"), "cut off")


def test_a_compressed_copy_is_not_another_run(job, analyze):
    before = analyze(job)
    (job / "rank0.json.gz").write_bytes(gzip.compress((job / "rank0.json").read_bytes()))
    assert analyze(job) == before


def test_a_file_of_another_job_is_left_out(job, analyze):
    play(ranks=2)[0].save(job / "other.json")
    report = analyze(job)
    assert numbers(report) == [0, 1, 2, 3] and warned(report, "Not part of this job", "other.json")


@pytest.mark.parametrize(("name", "is_guess"), [("rank_{}.json", False), ("trace-{}.json", True)])
def test_ranks_that_the_header_does_not_state(tmp_path, analyze, name, is_guess):
    builders = play(slow_loader({10}), ranks=11, steps=3)
    for builder in builders:
        del builder.header["distributedInfo"]
    report = analyze(save(builders, tmp_path, name))
    assert of("straggler", report["findings"])[0]["ranks"] == [10]
    assert warned(report, "No rank is recorded") == is_guess


def test_a_folder_with_one_trace_reads_like_that_trace(tmp_path, analyze):
    path = play(loading(on={0}), ranks=1)[0].save(tmp_path / "t.pt.trace.json")
    assert analyze(tmp_path) == {**analyze(path), "source": str(tmp_path)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no profiler trace"),
        ({"config.json": "{}", "report.html": "<html>"}, "no profiler trace"),
        ({"rank0.json": "", "rank1.json": ""}, "rank0.json is empty (and 1 more"),
    ],
)
@pytest.mark.usefixtures("analyze")
def test_a_folder_with_nothing_usable_gets_one_line(tmp_path, capsys, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cli.main(["analyze", str(tmp_path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


UNGUARDED = """
import json, os, sys, torchtidy

class Mine(torchtidy.Pattern):
    slug = title = "mine"

    def check(self, run):
        where = "here" if os.getpid() == PARENT else "in a worker"
        yield torchtidy.Match(message=where, fix="", events=run.trace.named("aten::mm"))

PARENT = os.getpid()
print(json.dumps(torchtidy.analyze(sys.argv[1]).to_dict()))
assert "torch" not in sys.modules
"""


def test_an_unguarded_script_uses_the_pool_with_its_own_pattern_and_without_torch(tmp_path, job, analyze):
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", job]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    report = json.loads(done.stdout)
    [mine] = of("mine", report["findings"] + report["minor"])
    assert (mine["message"], mine["ranks"], done.stderr) == ("in a worker", [0, 1, 2, 3], "")
    assert report["ranks"] == analyze(job)["ranks"]


def test_a_worker_that_dies_costs_only_its_own_file():
    first, dead, last = workers.map_on_processes(lambda name: name or os._exit(1), ["a", "", "c"])
    assert (first, last) == ("a", "c") and "died" in str(dead)


class OnlyHere:
    """Like a pattern from a module that a worker cannot import."""

    def __call__(self, name):
        return name.upper()

    def __reduce__(self):
        return __import__, ("a_module_of_this_process_only",)


def test_work_that_a_worker_cannot_receive_is_done_here():
    assert list(workers.map_on_processes(OnlyHere(), ["a", "b"])) == ["A", "B"]


def test_a_dask_cluster_gives_the_same_report(tmp_path, job, analyze):
    distributed = pytest.importorskip("distributed")
    (job / "rank1.json").write_text("")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        output = tmp_path / "out.json"
        assert (
            cli.main(["analyze", "--scheduler", cluster.scheduler_address, "-o", str(output), str(job)]) == 0
        )
        assert cluster.workers[0].state.executed_count == 4
    assert json.loads(output.read_text()) == analyze(job)


def test_a_scheduler_that_does_not_answer(job, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(TorchtidyError, match="cannot reach a Dask scheduler"):
            torchtidy.analyze(job, scheduler=f"tcp://127.0.0.1:{not_listening.getsockname()[1]}")


@pytest.mark.parametrize(("stage", "cause"), [("start", "cannot reach"), ("workers", "has no workers")])
def test_a_timeout_as_python_3_10_raises_it(job, monkeypatch, stage, cause):
    monkeypatch.setattr(asyncio, "TimeoutError", type("TimeoutError", (Exception,), {}))
    client = mock.MagicMock()
    client.return_value.__exit__.return_value = False
    (client if stage == "start" else client.return_value.wait_for_workers).side_effect = asyncio.TimeoutError
    monkeypatch.setitem(sys.modules, "distributed", mock.Mock(Client=client))
    with pytest.raises(TorchtidyError, match=cause):
        torchtidy.analyze(job, scheduler="unused")


def test_a_scheduler_without_dask_says_what_to_install(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(TorchtidyError, match="needs Dask: pip install"):
        torchtidy.analyze(job, scheduler="unused")
