from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
# What each must show by the end, however the timings fall.
SHOWN = {
    "1_first_report": ["<iframe", "for-loop-indexing"],
    "2_from_finding_to_faster_model": ["split-cat", "outputs and gradients agree"],
    "3_exploring_a_trace": ["aten::addmm", "sync-dataloader"],
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook, timeout=600, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    for expected in SHOWN[path.stem]:
        assert expected in shown
