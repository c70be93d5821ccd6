import configparser
import subprocess
import sys
from pathlib import Path

import torchtidy
from torchtidy.fx.registry import passes
from torchtidy.packs import load_failures
from torchtidy.rules.discovery import patterns

ROOT = Path(__file__).parent.parent


def test_patterns_passes_and_reports_load_without_torch():
    script = (
        "import sys, torchtidy, torchtidy.report.html\n"
        "from torchtidy.rules.discovery import patterns\n"
        "from torchtidy.fx.registry import passes\n"
        "torchtidy.analyze, patterns(), [each.cases() for each in passes().values()]\n"
        "print(sorted({'torch', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_every_package_is_shipped():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "torchtidy").rglob("*.py")}
    folders |= {"torchtidy" / path.parent.relative_to(ROOT) for path in (ROOT / "patterns").rglob("*.py")}
    expected = {".".join(folder.parts) for folder in folders}
    assert set(config["options"]["packages"].split()) == expected


def test_patterns_and_passes_name_only_what_exists():
    assert load_failures() == ()
    assert {pattern.fix_pass for pattern in patterns().values()} - {None} == set(passes())
    assert {slug for pattern in patterns().values() for slug in pattern.explains} <= set(patterns())


def test_every_public_name_loads():
    assert all(callable(getattr(torchtidy, name)) for name in torchtidy.__all__)
