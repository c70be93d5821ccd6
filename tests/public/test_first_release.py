import subprocess
import sys
from pathlib import Path

from torchtidy.fx.registry import passes


def test_a_program_written_against_the_first_release_runs(tmp_path):
    subprocess.run([sys.executable, Path(__file__).with_name("program.py")], cwd=tmp_path, check=True)


def test_the_first_passes_keep_their_order():
    first = ["create-on-device", "hoist-cat", "avoid-materialization", "split-cat", "batch-linears"]
    first += ["batch-chunk-ops", "vectorize-loop", "fuse-native", "reuse-results"]
    assert [name for name in passes() if name in first] == first
