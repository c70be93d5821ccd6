"""The manual's one-file rule, as another package's pack."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "architecture.md"


def test_a_pack_brings_a_rule_with_its_pass_and_loads_without_torch(tmp_path):
    rule = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "my_pack.py").write_text(rule, encoding="utf-8")
    (info := tmp_path / "my_pack-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my_pack\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torchtidy.patterns]\nmine = my_pack\n")
    script = (
        "import gc, sys; from torchtidy import cli; gc.collect(); cli.main(['explain', 'squared-abs'])\n"
        "assert 'torch' not in sys.modules"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": path}, encoding="utf-8"
    )
    assert "only to be squared" in printed and "Squares the tensor itself" in printed
    assert "errors of 1024" in printed
