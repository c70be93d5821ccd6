import pytest

from torchtidy.rules.suppression import Suppressions
from torchtidy.source.places import Frame, Site

SOURCE = """\
a = f(x)  # torchtidy: ignore[split-cat, growing-cat]
b = f(x)
for i in range(3):  # torchtidy: ignore[split-cat]
    c = x[i]
d = f(
    x,  # torchtidy: ignore
)
e = "# torchtidy: ignore"
if x:
    g = f(x)  # noqa  # torchtidy:ignore[split-cat]
    h = f(x)
i = f(x)  # torchtidy: ignore[splitcat]
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SOURCE)
    return str(path)


def covered_lines(script, slug):
    suppressions = Suppressions({"split-cat", "growing-cat", "host-sync"})
    return [line for line in range(1, 13) if suppressions.covers(slug, Site((Frame(script, line),)))]


def test_a_comment_covers_its_statement_and_the_block_that_it_heads(script):
    assert covered_lines(script, "split-cat") == [1, 3, 4, 5, 6, 7, 10]
    assert covered_lines(script, "growing-cat") == [1, 5, 6, 7]
    assert covered_lines(script, "host-sync") == [5, 6, 7]


def test_a_comment_covers_the_library_code_that_its_line_calls(script):
    site = Site((Frame("/env/site-packages/transformers/activations.py", 40), Frame(script, 1)))
    assert Suppressions({"split-cat"}).covers("split-cat", site)


def test_a_misspelled_slug_is_pointed_out(script):
    suppressions = Suppressions({"split-cat", "growing-cat"})
    suppressions.covers("split-cat", Site((Frame(script, 2),)))
    assert suppressions.warnings == [f"{script}:12: unknown pattern 'splitcat': did you mean 'split-cat'?"]
