import pytest

from torchtidy import TorchtidyError
from torchtidy.rules.settings import Settings

CONFIG = '[tool.torchtidy]\nignore = ["host-sync"]\nthreshold = "5%"\n'


@pytest.fixture
def pyproject(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_nearest_pyproject_is_read_however_it_was_saved(pyproject, encoding, newline):
    pyproject.write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    assert Settings.load() == Settings(ignore=frozenset({"host-sync"}), threshold=0.05)


def test_arguments_override_the_file_and_ignores_add_up(pyproject):
    pyproject.write_text(CONFIG)
    settings = Settings.load(ignore="split-cat, growing-cat", threshold=0.1)
    assert settings == Settings(ignore=frozenset({"host-sync", "split-cat", "growing-cat"}), threshold=0.1)
    assert Settings.load(select=["host-sync"]).wants("host-sync")
    assert not Settings.load(select=["host-sync"]).wants("split-cat")


def test_an_unknown_slug_gets_a_suggestion():
    with pytest.raises(TorchtidyError, match="unknown pattern 'split_cats': did you mean 'split-cat'"):
        Settings.load(ignore=["split_cats"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.torchtidy]\nignores = []", "did you mean 'ignore'"),
        ("[tool.torchtidy]\nselect = ['hostsync']", "did you mean 'host-sync'"),
        ("[tool.torchtidy]\nselect = 3", "takes pattern slugs"),
        ("[tool.torchtidy]\nthreshold = 5", "such as 0.05 or '5%'"),
        ("[tool.torchtidy]\nthreshold = nan", "such as 0.05 or '5%'"),
        ("[tool.torchtidy]\nselect = [", "pyproject.toml"),
        ("[tool]\ntorchtidy = 1", "must be a table"),
    ],
)
def test_a_bad_setting_names_the_file_and_the_cause(pyproject, text, message):
    pyproject.write_text(text)
    with pytest.raises(TorchtidyError, match=message) as raised:
        Settings.load()
    assert str(pyproject) in str(raised.value)


def test_a_broken_pyproject_that_is_not_about_us_is_passed_over(pyproject):
    pyproject.write_text("[project\n")
    assert Settings.load() == Settings()


def test_a_pyproject_that_is_not_utf8_is_refused_as_toml_demands(pyproject):
    pyproject.write_bytes(CONFIG.encode("utf-16"))
    with pytest.raises(TorchtidyError, match=r"pyproject.toml: 'utf-8' codec can't decode"):
        Settings.load()
