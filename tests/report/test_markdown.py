import re

from markdown_it import MarkdownIt

from tests.support.reports import STATEMENT, finding, full_summary, summary
from torchtidy.fx.registry import passes
from torchtidy.report import markdown


def test_a_finding_shows_its_source_fix_safety_and_graphs():
    text = markdown.render(full_summary())
    for expected in (f"> 20  {STATEMENT}", "**Fix** (exact)", "joined = x", "cat(pieces)", "alias(x)"):
        assert expected in text


def test_every_link_lands_inside_the_file():
    page = MarkdownIt().enable("table").render(markdown.render(full_summary()))
    links = set(re.findall(r'href="(.*?)"', page))
    assert {"#finding-1", "#pattern-split-cat", "#pass-split-cat", "#bench-split-cat"} <= links
    assert links <= {f"#{target}" for target in re.findall(r'<a id="(.*?)"', page)}


def test_the_benchmark_shows_its_cases_its_command_and_whether_a_gpu_ran_it():
    report = full_summary()
    benchmark = markdown.render(report).partition('id="bench-split-cat"')[2]
    page = MarkdownIt().enable("table").render(benchmark)
    assert all(f">{case.name}</td>" in page for case in passes()["split-cat"].cases())
    assert "CUDA kernels (simulated)</th>" in page and "CPU times are from" in page
    assert "torchtidy bench split-cat --device cuda" in benchmark
    assert "not measured on CUDA" in benchmark
    report.findings[0].benchmark.on_cuda = report.findings[0].benchmark.checked = True
    assert "not measured on CUDA" not in markdown.render(report)


def test_a_pass_that_this_release_lacks_gets_no_dead_link():
    text = markdown.render(summary(finding(fix_pass="long-gone")))
    assert "long-gone" in text
    assert "#pass-" not in text


def test_a_comment_in_a_manuals_code_is_not_taken_for_a_heading():
    text = markdown.render(full_summary())
    assert "\n#### Fix\n" in text
    assert "\n# keep it\n" in text


def test_it_fits_in_a_pull_request_comment():
    graph = "value = some_op(another_value, a_third_value)\n" * 500
    text = markdown.render(
        summary(*(finding(line=n, graph_before=graph, graph_after=graph) for n in range(2, 300)))
    )
    assert len(text) < 65_536
    assert "248 more are in the JSON report" in text
