"""A callback for Lightning."""

import sys
from importlib.util import find_spec
from typing import Any

from torchtidy.integrations.callback import ProfilingCallback

# The library has two names, and a trainer accepts only the callbacks of its own.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning")):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class TorchtidyCallback(ProfilingCallback, Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[TorchtidyCallback("report.html")])`. A step ends where an optimizer has stepped."""

    _global_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step
        self._start(type(pl_module).__name__)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # It stands still over the batches of an accumulation.
        if trainer.global_step != self._global_step or not trainer.optimizers:
            self._global_step = trainer.global_step
            self._step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._abandon()
