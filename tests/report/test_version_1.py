"""Reports as the first release wrote them. These files never change: every later release must open them."""

import json
from pathlib import Path

import pytest

import torchtidy

FOLDER = Path(__file__).parent / "version_1"


def holds(loaded, stored):
    """Whether all that was stored is still there. A later release may add keys."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize("name", ["demo", "gloo_rank", "simulated_job"])
def test_it_opens_whole_and_renders(name, tmp_path):
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    del stored["schema_version"], stored["torchtidy_version"]
    report = torchtidy.Report.load(FOLDER / f"{name}.json")
    assert holds(report.to_dict(), stored)
    for suffix in ("html", "md", "sarif"):
        report.save(tmp_path / f"report.{suffix}")
        assert stored["findings"][0]["pattern"] in (tmp_path / f"report.{suffix}").read_text(encoding="utf-8")


def test_its_shapes_still_run():
    (result,) = torchtidy.bench("split-cat", shapes=FOLDER / "demo.json").results
    assert (result.case, result.check) == ("train_demo.py:29", "exact")
