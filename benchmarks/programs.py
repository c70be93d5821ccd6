"""The sample programs in `workloads/`.

Each has `build(fixed) -> step`. Unfixed, it holds one anti-pattern, at the lines marked `# slow`. The
`clean_` ones only look wrong. They are model-written, after public reports of slow code.
"""

import csv
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent / "workloads"


@dataclass(frozen=True)
class Workload:
    name: str
    pattern: str | None

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.py"

    @property
    def marked_lines(self) -> set[int]:
        lines = self.path.read_text().splitlines()
        return {number for number, text in enumerate(lines, 1) if text.endswith("# slow")}

    def build(self, fixed: bool, device: str = "cpu") -> Callable[[], Any]:
        import torch

        spec = importlib.util.spec_from_file_location(f"workload_{self.name}", self.path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        with torch.device(device):
            step: Callable[[], Any] = module.build(fixed)
        return step


def workloads() -> dict[str, Workload]:
    with (FOLDER / "index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    return {row["name"]: Workload(row["name"], row["pattern"].strip("-") or None) for row in rows}
