import json

import pytest
import torch

import torchtidy


@pytest.fixture
def prof():
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(torch.ones(2, 256)).sum().backward()
        optimizer.step()

    step()
    with torch.profiler.profile(with_stack=True, record_shapes=True) as prof:
        step()
    return prof


def test_the_json_has_the_old_form_and_keeps_other_files(prof, tmp_path, capsys):
    path = tmp_path / "torchtidy_report.json"
    path.write_text('{"other.py": []}')
    assert torchtidy.report_all_anti_patterns(prof, False, False, str(tmp_path)) is None
    assert capsys.readouterr().out == ""
    by_file = json.loads(path.read_text())
    assert by_file.pop("other.py") == []
    ((file, entries),) = by_file.items()
    assert file.endswith("test_pattern_matcher.py")
    assert all(list(entry) == ["line_number", "name", "url", "message"] for entry in entries)
    assert "Gradient Set To Zero Instead of None Pattern" in [entry["name"] for entry in entries]


def test_it_prints_by_default(prof, capsys):
    torchtidy.report_all_anti_patterns(prof, should_benchmark=True)
    assert "torchtidy.profile()" in capsys.readouterr().out


def test_a_file_that_is_not_ours_is_left_alone(prof, tmp_path):
    path = tmp_path / "torchtidy_report.json"
    path.write_text("notes")
    with pytest.raises(torchtidy.TorchtidyError, match="left as it is"):
        torchtidy.report_all_anti_patterns(prof, json_report_dir=str(tmp_path))
    assert path.read_text() == "notes"
