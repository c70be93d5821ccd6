import ast
import re
import runpy
from pathlib import Path

import pytest

from tests.support.reports import full_summary
from torchtidy import Report

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(DOCS / "generate.py"))["pages"]()


@pytest.mark.parametrize("name", ["patterns.md", "passes.md"])
def test_the_page_is_current(pages, name):
    is_current = (DOCS / name).read_text(encoding="utf-8") == pages[name]
    assert is_current, "run `make docs`"


def test_the_code_in_the_manuals_is_python(pages):
    samples = re.findall(r"^```python\n(.*?)^```", "\n".join(pages.values()), re.MULTILINE | re.DOTALL)
    assert samples
    for sample in samples:
        ast.parse(sample)


def test_every_json_key_is_documented():
    text = (DOCS / "reports.md").read_text(encoding="utf-8").partition("\n## JSON")[2]
    documented = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", text, re.MULTILINE))))
    data = Report(full_summary()).to_dict()
    assert documented == {*data, *data["findings"][0]}
