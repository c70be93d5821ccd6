"""Records one step's ops with torch's passive observer, and marks among them what it cannot see."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FrameType

import torch

from torchtidy import compat
from torchtidy.capture.clock import active_accelerator
from torchtidy.capture.lines import LineFollower
from torchtidy.capture.quiet import without_native_log
from torchtidy.dataflow.graph import Phase
from torchtidy.dataflow.recording import Recording, read_recording
from torchtidy.dataflow.recording_file import MARK, UNREADABLE
from torchtidy.dataflow.recording_notes import Known, Line, Note, Operands
from torchtidy.source import Site

MOST_BYTES = 256 << 20  # about 250,000 calls and lines
TOO_LONG = "it runs more ops and lines than a recording holds"
_LINES_BETWEEN_CHECKS = 64
_MOST_KNOWN_TENSORS = 20_000
# For each op whose arguments it cannot describe (sparse CSR, nested), the observer pops its stack once too
# often, and it crashes the process once that is empty. So the stack is kept padded with entries to lose.
_PADDING = 2048
_PADDING_PER_UNREADABLE_OP = 16  # its backward runs more of them, and no line in between


class ObserverInUse(Exception):
    pass


class Recorder:
    def __init__(
        self,
        folder: str,
        *,
        watched: Mapping[CodeType, Callable[[FrameType], None]],
        on_outermost_module: Callable[[torch.nn.Module], None],
        on_cut_off: Callable[[str], None],
    ) -> None:
        self._path = Path(tempfile.mkdtemp(dir=folder), "ops.json")
        self._on_outermost_module = on_outermost_module
        self._on_cut_off = on_cut_off
        self._follower = LineFollower(self, watched)
        self._undo = ExitStack()
        self._notes: list[Note] = []
        self._last: Line | None = None
        self._lines = 0
        self._paths: dict[int, str] = {}
        self._parameters: dict[int, torch.Tensor] = {}
        self.saw_every_line = True

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Start the observer, and tell it what matters about the tensors that exist already."""
        self._undo.enter_context(without_native_log())
        compat.add_observer(str(self._path))
        if not self._path.exists():
            self._undo.close()
            raise ObserverInUse
        self._undo.callback(compat.remove_observer)
        self._file = self._undo.enter_context(self._path.open("rb"))
        compat.enable_observer(True)
        _pad(_PADDING)
        with compat.without_torch_function():
            for tensor in tensors:
                if len(self._notes) < _MOST_KNOWN_TENSORS and _is_remarkable(tensor):
                    self._introduce(tensor)
            self._introduce_gradients()

    def start(self) -> None:
        self._follower.start()

    def stop(self) -> None:
        if self._follower.is_active:
            if self._last is not None:  # so that the last op's autograd nodes are counted
                self._mark(self._last._replace(sequence=compat.next_autograd_sequence()))
            self.saw_every_line = self._follower.stop()
        self._parameters.clear()
        self._undo.close()

    def abandon_in_child(self) -> None:
        """A forked worker must not write to the parent's file."""
        self._follower.stop()
        compat.enable_observer(False)

    def read(self) -> Recording:
        return read_recording(self._path.read_bytes(), self._notes)

    def on_line(self, site: Site, phase: Phase, operands: Operands | None) -> None:
        autocast = _autocast_dtypes() if compat.is_any_autocast_enabled() else None
        sequence = compat.next_autograd_sequence()
        self._last = Line(site, phase, torch.is_grad_enabled(), autocast, sequence, operands)
        self._mark(self._last)
        self._lines += 1
        if self._lines % _LINES_BETWEEN_CHECKS == 0 or phase == "backward":
            self._check_file()

    def on_module(self, module: torch.nn.Module, *, outermost: bool) -> str:
        if id(module) not in self._paths:
            self._paths[id(module)] = type(module).__name__
            self._introduce_module(module)
        if outermost:
            self._on_outermost_module(module)
        return self._paths[id(module)]

    def on_backward_end(self) -> None:
        with compat.without_torch_function():
            self._introduce_gradients()

    def on_fault(self, error: Exception) -> None:
        self._on_cut_off(f"following it failed with {type(error).__name__}: {error}")

    def _mark(self, note: Note, *carried: torch.Tensor) -> None:
        self._notes.append(note)
        compat.close_range(compat.open_range(MARK, len(self._notes) - 1, *carried))

    def _introduce(self, tensor: torch.Tensor, *, name: str = "", is_buffer: bool = False) -> None:
        if not _is_describable(tensor):
            return
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter:
            self._parameters[id(tensor)] = tensor
        known = Known(
            requires_grad=tensor.requires_grad,
            is_plain=_is_plain(tensor),
            is_parameter=is_parameter,
            is_buffer=is_buffer,
            object_id=id(tensor) if is_parameter else None,
            name=name,
        )
        self._mark(known, tensor)

    def _introduce_module(self, root: torch.nn.Module) -> None:
        # Through torch's own methods, since a wrapper's override may gather shards.
        with compat.without_torch_function():
            for path, module in torch.nn.Module.named_modules(root):
                if path:
                    self._paths[id(module)] = path
            for name, parameter in torch.nn.Module.named_parameters(root):
                self._introduce(parameter, name=name)
            for name, buffer in torch.nn.Module.named_buffers(root):
                self._introduce(buffer, name=name, is_buffer=True)

    def _introduce_gradients(self) -> None:
        for object_id, parameter in self._parameters.items():
            if parameter.is_leaf and parameter.grad is not None and _is_describable(parameter.grad):
                self._mark(Known(gradient_of=object_id), parameter.grad)

    def _check_file(self) -> None:
        unreadable = self._file.read().count(UNREADABLE)
        if os.fstat(self._file.fileno()).st_size > MOST_BYTES:
            self._on_cut_off(TOO_LONG)
        elif unreadable and active_accelerator() is not None:
            # Backward then runs on another thread, whose stack cannot be padded from here.
            self._on_cut_off("torch's observer cannot follow its sparse or nested tensors on an accelerator")
        elif unreadable:
            _pad(unreadable * _PADDING_PER_UNREADABLE_OP)


def _pad(count: int) -> None:
    """A range that ends while the observer is off stays on its stack, and is never written."""
    ranges = [compat.open_range(MARK) for _ in range(count)]
    compat.enable_observer(False)
    for opened in reversed(ranges):
        compat.close_range(opened)
    compat.enable_observer(True)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _is_describable(tensor: torch.Tensor) -> bool:
    return tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_nested


def _is_remarkable(tensor: torch.Tensor) -> bool:
    """Whether the observer alone would get it wrong. It takes a tensor without dims for a Python number."""
    if type(tensor).__module__.startswith("torch._subclasses"):  # left behind by a compilation
        return False
    return type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.dim() == 0


def _autocast_dtypes() -> dict[str, str]:
    devices = {"cpu", active_accelerator() or "cpu"}
    return {
        device: str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        for device in devices
        if torch.is_autocast_enabled(device)
    }
