"""Light views of single rows. They are made on demand, and two views of one row are equal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torchtidy.source.places import Site
from torchtidy.trace.columns import DEVICE_KINDS, HOST_KINDS, DeviceKind, HostKind
from torchtidy.trace.frames import site_of_call_stack

if TYPE_CHECKING:
    from torchtidy.trace.columns import DeviceColumns, HostColumns
    from torchtidy.trace.trace import Trace


class _View:
    __slots__ = ("_columns", "row", "trace")
    _columns: HostColumns | DeviceColumns
    row: int
    trace: Trace

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _View) and self.row == other.row and self._columns is other._columns

    def __hash__(self) -> int:
        return self.row

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.row}: {self.name[:60]}, {self.duration} ns>"

    @property
    def name(self) -> str:
        return self._columns.names[self._columns.name.item(self.row)]

    @property
    def start(self) -> int:
        return self._columns.start.item(self.row)

    @property
    def end(self) -> int:
        return self._columns.end.item(self.row)

    @property
    def duration(self) -> int:
        return self._columns.end.item(self.row) - self._columns.start.item(self.row)

    @property
    def step(self) -> int | None:
        """An index into `trace.steps`."""
        step = self._columns.step.item(self.row)
        return step if step >= 0 else None

    @property
    def args(self) -> Mapping[str, Any]:
        """The arguments that are kept (see `records`), under their names in the file."""
        return self._columns.argument_table[self._columns.arguments.item(self.row)]


class Event(_View):
    """An op, an annotation or a runtime call. Times are nanoseconds."""

    __slots__ = ()
    _columns: HostColumns

    def __init__(self, trace: Trace, row: int) -> None:
        self.trace = trace
        self.row = row
        self._columns = trace.host

    @property
    def kind(self) -> HostKind:
        return HOST_KINDS[self._columns.kind.item(self.row)]

    @property
    def thread(self) -> int:
        return self._columns.thread.item(self.row)

    @property
    def parent(self) -> Event | None:
        row = self._columns.parent.item(self.row)
        return Event(self.trace, row) if row >= 0 else None

    @property
    def children(self) -> list[Event]:
        stop = self._columns.stop.item
        children = []
        row, last = self.row + 1, stop(self.row)
        while row < last:
            children.append(Event(self.trace, row))
            row = stop(row)
        return children

    def ancestors(self) -> Iterator[Event]:
        """Nearest first."""
        event = self.parent
        while event is not None:
            yield event
            event = event.parent

    def descendants(self) -> Iterator[Event]:
        """In the order in which they began."""
        return (Event(self.trace, row) for row in range(self.row + 1, self._columns.stop.item(self.row)))

    @property
    def shapes(self) -> list[Any]:
        """One entry per argument: its sizes, a list of sizes for a tensor list, or `[]`."""
        return self._inputs("Input Dims", list)

    @property
    def strides(self) -> list[Any]:
        return self._inputs("Input Strides", list)

    @property
    def dtypes(self) -> list[str]:
        """C++ type names. Early traces list fewer of these than shapes."""
        return self._inputs("Input type", str)

    @property
    def concrete(self) -> list[str]:
        """The values of scalar arguments as text, and "" for the others."""
        return self._inputs("Concrete Inputs", str)

    @property
    def sequence(self) -> int | None:
        sequence = self._columns.sequence.item(self.row)
        return sequence if sequence >= 0 else None

    @property
    def backward(self) -> list[Event]:
        """The autograd nodes that ran for this event or for those beneath it."""
        rows = self.trace.backward_links.into(self.row, self._columns.stop.item(self.row))
        return [Event(self.trace, row) for row in sorted(rows)]

    @property
    def forward(self) -> Event | None:
        """For an event in the backward pass, the op whose gradient it computes."""
        row = self.row
        while row >= 0 and not self._columns.is_backward_node.item(row):
            row = self._columns.parent.item(row)
        forward = self._columns.forward.item(row) if row >= 0 else -1
        return Event(self.trace, forward) if forward >= 0 else None

    @property
    def device_work(self) -> list[DeviceEvent]:
        """What was launched at or beneath this event, in the order of launch."""
        rows = self.trace.launch_links.into(self.row, self._columns.stop.item(self.row))
        return [DeviceEvent(self.trace, row) for row in rows]

    @property
    def site(self) -> Site:
        """Where it was called from. Backward work is placed at its forward op."""
        if not self.trace.has_stacks:
            return Site(exact=False)
        if (forward := self.forward) is not None and (site := forward._own_site()).frames:
            return site
        return self._own_site()

    def _own_site(self) -> Site:
        if self.trace.has_call_stacks:
            for event in (self, *self.ancestors()):
                stack = event.args.get("Call stack")
                if stack and isinstance(stack, str):
                    return site_of_call_stack(stack)
        return self.trace.frames.site_at(self.thread, self.start)

    def _inputs(self, key: str, item_type: type) -> list[Any]:
        values = self.args.get(key)
        if not isinstance(values, list):
            return []
        return [value if isinstance(value, item_type) else item_type() for value in values]


class DeviceEvent(_View):
    """A kernel, a copy or a fill on a device. Times are nanoseconds."""

    __slots__ = ()
    _columns: DeviceColumns

    def __init__(self, trace: Trace, row: int) -> None:
        self.trace = trace
        self.row = row
        self._columns = trace.device

    @property
    def kind(self) -> DeviceKind:
        return DEVICE_KINDS[self._columns.kind.item(self.row)]

    @property
    def device(self) -> int:
        return self._columns.device.item(self.row)

    @property
    def stream(self) -> int:
        return self._columns.stream.item(self.row)

    @property
    def bytes(self) -> int:
        return self._columns.bytes.item(self.row)

    @property
    def launch(self) -> Event | None:
        """The runtime call that queued it. None where that happened before recording began."""
        row = self._columns.launch.item(self.row)
        return Event(self.trace, row) if row >= 0 else None
