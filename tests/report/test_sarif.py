import json

from tests.support.reports import finding, full_summary, summary
from torchtidy.report import sarif


def results(*findings):
    return json.loads(sarif.render(summary(*findings)))["runs"][0]["results"]


def places(result, key="locations"):
    found = (location["physicalLocation"] for location in result[key])
    return [(it["artifactLocation"]["uri"], it["region"]["startLine"]) for it in found]


def test_each_finding_is_a_result_with_its_rule():
    log = json.loads(sarif.render(full_summary()))
    assert log["version"] == "2.1.0"
    (run,) = log["runs"]
    rules = run["tool"]["driver"]["rules"]
    assert [rules[result["ruleIndex"]]["id"] for result in run["results"]] == ["split-cat", "host-sync"]
    assert [result["ruleId"] for result in run["results"]] == ["split-cat", "host-sync"]
    assert "saves 20.0 ms per step" in run["results"][0]["message"]["text"]
    assert [it["level"] for it in run["invocations"][0]["toolExecutionNotifications"]] == ["warning", "note"]


def test_paths_are_uris_from_the_repository_root(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "jobs").mkdir()
    monkeypatch.chdir(tmp_path / "jobs")
    files = [str(tmp_path / "my model#1.py"), "train.py", "/elsewhere/a.py", r"C:\code\a.py"]
    assert [places(result)[0][0] for result in results(*(finding(file=file) for file in files))] == [
        "my%20model%231.py",
        "jobs/train.py",
        "file:///elsewhere/a.py",
        "file:///C:/code/a.py",
    ]


def test_a_line_in_a_library_is_shown_at_the_users_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (result,) = results(finding(file="/env/site-packages/lib/net.py", user_file="train.py", user_line=5))
    assert places(result) == [("train.py", 5)]
    assert places(result, "relatedLocations") == [("file:///env/site-packages/lib/net.py", 20)]


def test_a_finding_without_a_line_still_has_a_location(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert places(results(finding(file=None, line=None, statement=None))[0]) == [("train.py", 1)]


def test_fingerprints_survive_moved_lines_and_tell_twins_apart():
    before = results(finding(line=10), finding(line=30))
    after = results(finding(line=45, saving_s=0.5), finding(line=25))
    first, second = (result["partialFingerprints"] for result in before)
    assert first["primaryLocationLineHash"] != second["primaryLocationLineHash"]
    assert first != second
    assert [result["partialFingerprints"] for result in after] == [second, first]


def test_braces_are_no_placeholders_and_indexing_is_no_link():
    text = results(finding(message="layers[0](x) fills {0}."))[0]["message"]["text"]
    assert text.startswith("layers[0] (x) fills {{0}}.")
