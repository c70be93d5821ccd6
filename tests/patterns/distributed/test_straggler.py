import pytest

import torchtidy
from tests.support.jobs import play, save, slow_loader
from tests.support.shared import shared_trace
from torchtidy.pipeline.ranks import files as ranks_flow
from torchtidy.pipeline.ranks import reduction


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(ranks_flow, "map_on_processes", map)


@pytest.fixture
def analyze(tmp_path):
    return lambda builders: torchtidy.analyze(save(builders, tmp_path)).to_dict()


def stragglers(report):
    return [finding for finding in report["findings"] + report["minor"] if finding["pattern"] == "straggler"]


def late_by(delays_us):
    """Rank 1 is late by each step's entry, or rank 0 where that is negative."""
    return lambda builder, rank, step: builder.python(max(delays_us[step] * (1 if rank == 1 else -1), 0))


@pytest.mark.parametrize("device", [{}, {"gpu": None}], ids=["nccl", "gloo"])
def test_the_rank_with_the_shortest_collectives_is_named_with_what_it_was_doing(analyze, device):
    report = analyze(play(slow_loader({2}), **device))
    [finding] = stragglers(report)
    assert finding["ranks"] == [2] and finding in report["findings"]
    assert "DataLoader" in finding["message"] and "num_workers" in finding["fix"]
    assert "thin evidence" not in finding["message"]
    assert [row["is_straggler"] for row in report["ranks"]] == [False, False, True, False]
    assert [row["wait_s"] for row in report["ranks"]] == pytest.approx([4.95e-3, 4.95e-3, 0, 4.95e-3], 0.01)
    assert "exposed-communication" not in [f["pattern"] for f in report["findings"] if f["saving_s"] > 1e-3]


def test_the_saving_is_what_the_fix_gains(analyze):
    slow, fixed = analyze(play(slow_loader({2}))), analyze(play(slow_loader(set())))
    gain_s = slow["step_time_s"] - fixed["step_time_s"]
    assert stragglers(slow)[0]["saving_s"] == pytest.approx(gain_s, rel=0.01)
    assert slow["total_saving_s"] <= gain_s + fixed["total_saving_s"] + 1e-4
    assert not stragglers(fixed)


def test_a_slower_device_is_told_from_a_slower_host(analyze):
    def extra(builder, rank, step):
        builder.op("aten::bmm", kernel="flash_fwd", device_us=6000 if rank == 0 else 2000)

    [finding] = stragglers(analyze(play(extra)))
    assert finding["ranks"] == [0] and "`flash_fwd`" in finding["message"] and "throttled" in finding["fix"]


def test_with_stacks_it_is_placed_at_the_function_that_only_one_rank_runs(analyze):
    def extra(builder, rank, step):
        with builder.frame("train.py", 10, "prepare"):
            builder.python(2000)
            if rank == 0:
                with builder.frame("train.py", 42, "log_histograms"):
                    builder.python(3000)

    [finding] = stragglers(analyze(play(extra)))
    assert (finding["file"], finding["line"], finding["ranks"]) == ("train.py", 42, [0])
    assert "3.0 ms goes to `log_histograms`" in finding["message"]


def test_a_slow_host_is_several_ranks(analyze):
    [finding] = stragglers(analyze(play(slow_loader({6, 7}), ranks=8)))
    assert finding["ranks"] == [6, 7] and finding["message"].startswith("Ranks 6, 7 come")


def test_the_saving_ends_at_the_next_latest_rank(analyze):
    def extra(builder, rank, step):
        builder.python([0, 0, 1000, 5000][rank])

    [finding] = stragglers(analyze(play(extra)))
    assert (finding["ranks"], finding["saving_s"]) == ([3], pytest.approx(4e-3, 0.01))


def test_hosts_need_no_common_clock(analyze):
    builders = play(slow_loader({1}))
    builders[3].header["baseTimeNanoseconds"] = 7_000_000_000
    assert [finding["ranks"] for finding in stragglers(analyze(builders))] == [[1]]


@pytest.mark.parametrize(("steps", "words"), [(1, "One step is thin"), (2, "Two steps are thin")])
def test_few_steps_are_called_thin_evidence(analyze, steps, words):
    [finding] = stragglers(analyze(play(slow_loader({1}), steps=steps)))
    assert words in finding["message"]


def test_a_long_trace_is_compared_on_whole_steps(analyze, monkeypatch):
    def extra(builder, rank, step):
        builder.all_reduce(10)
        builder.python(5000 * (rank == 1))

    monkeypatch.setattr(reduction, "MOST_COLLECTIVES", 7)
    [finding] = stragglers(analyze(play(extra, steps=9)))
    assert "3 of 6 collectives" in finding["message"] and finding["saving_s"] == pytest.approx(5e-3, 0.01)


TRAPS = {
    "ranks take turns": {"extra": lambda builder, rank, step: builder.python(5000 * (rank == step))},
    "one hiccup": {"extra": late_by([0, 90_000, 0, 0]), "ranks": 2},
    "one rank began recording late": {"extra": late_by([40_000, 0, 0, 0]), "ranks": 2},
    "every rank is slow": {"extra": slow_loader({0, 1, 2, 3})},
    "one rank is early": {"extra": slow_loader({0, 1, 2})},
    "a lead too small to matter": {"extra": slow_loader({1}, us=100)},
    "jitter on CPUs": {"extra": late_by([1700, 3900, 3700, 6000]), "ranks": 2, "gpu": None},
    "one step of jitter on CPUs": {"extra": late_by([3000]), "ranks": 2, "steps": 1, "gpu": None},
    "the wait is hidden behind compute": {"extra": slow_loader({1}, us=2000), "overlapped_us": 4000},
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_only_looks_like_a_straggler(analyze, trap):
    report = analyze(play(**TRAPS[trap]))
    assert not stragglers(report) and not any(row["is_straggler"] for row in report["ranks"])
    assert "straggler" not in [skipped["pattern"] for skipped in report["skipped"]]


def test_a_long_but_uneven_delay_on_cpus_is_no_jitter(analyze):
    [finding] = stragglers(analyze(play(late_by([30_000, 55_000, 21_000]), ranks=2, steps=3, gpu=None)))
    assert finding["ranks"] == [1] and finding["saving_s"] == pytest.approx(0.03, 0.01)


def test_ranks_that_recorded_different_steps_are_not_compared(analyze):
    builders = play(slow_loader({1}), ranks=2)
    for event in builders[1].events:
        event["name"] = event["name"].replace("ProfilerStep#", "ProfilerStep#10")
    report = analyze(builders)
    assert not stragglers(report)
    assert any("record the same steps" in skipped["reason"] for skipped in report["skipped"])


def test_one_rank_alone_says_what_it_lacks(tmp_path):
    report = torchtidy.analyze(play(slow_loader({1}))[0].save(tmp_path / "t.json")).to_dict()
    assert any("needs the other ranks" in skipped["reason"] for skipped in report["skipped"])


def test_it_can_be_ignored(tmp_path):
    assert not stragglers(
        torchtidy.analyze(save(play(slow_loader({1})), tmp_path), ignore="straggler").to_dict()
    )


def test_rank_7_of_dlrm_on_thin_evidence():
    files = [shared_trace(f"dlrm-8gpu-rank{rank}") for rank in range(8)]
    report = torchtidy.analyze(files).to_dict()
    [finding] = stragglers(report)
    assert finding["ranks"] == [7] and finding in report["findings"]
    assert "One step is thin evidence" in finding["message"]
    assert [row["rank"] for row in report["ranks"] if row["is_straggler"]] == [7]
    assert report["source"].endswith("dlrm-8gpu-rank*")


def test_sampled_ranks_whose_collectives_do_not_line_up_have_none():
    report = torchtidy.analyze([shared_trace(f"sampled-recsys-rank{rank}") for rank in range(2)]).to_dict()
    assert not stragglers(report)
    assert any("2 of the job's 128 ranks" in warning for warning in report["warnings"])
