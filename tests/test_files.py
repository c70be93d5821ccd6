from pathlib import Path

import pytest

from torchtidy import TorchtidyError
from torchtidy.files import check_writable, write_atomically


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    target = tmp_path / "report.md"
    target.write_text("old")

    def disk_full(path, data):
        path.write_text("par")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(TorchtidyError, match="No space left"):
        write_atomically(target, "new")
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "old"


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "latest.md").symlink_to(tmp_path / "run.md")
    write_atomically(tmp_path / "latest.md", "new")
    assert (tmp_path / "latest.md").is_symlink() and (tmp_path / "run.md").read_text() == "new"


@pytest.mark.parametrize(("name", "cause"), [(".", "it is a folder"), ("absent/report.md", "does not exist")])
def test_an_unwritable_path_is_refused(tmp_path, name, cause):
    with pytest.raises(TorchtidyError, match=cause):
        check_writable(tmp_path / name)
