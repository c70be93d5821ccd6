"""A callback for the Hugging Face `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from torchtidy.integrations.callback import ProfilingCallback


class TorchtidyCallback(ProfilingCallback, TrainerCallback):  # type: ignore[misc]
    """`Trainer(..., callbacks=[TorchtidyCallback("report.html")])`. A step holds a whole accumulation."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(type(kwargs.get("model")).__name__)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()
