"""A copy-on-write view of the file system. Its state is on disk, so a script's processes all share it."""

import errno
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress

# Bound before `divert` replaces them.
from os import listdir, lstat, mkdir, readlink, rename, symlink, unlink, utime
from os import open as open_descriptor
from os import rmdir as remove_folder
from pathlib import Path

_open = open
_MOST_LINKS = 40
_LONG_AGO = 10**9


class Overlay:
    """What is written goes beneath `folder`, and hides what it replaces. Paths under `shared` are left alone.

    Methods take the real paths that `resolve` returns.
    """

    def __init__(self, folder: str, shared: Sequence[str] = ()) -> None:
        self.folder = folder
        self._upper = f"{folder}/files"
        self.shared = tuple(f"{path}/" for path in (folder, *shared))
        self._deletions = f"{folder}/deleted"
        self._deleted: tuple[str, ...] = ()
        self._deletions_read = 0
        self._lower_folders: set[str] = set()  # known to be no links

    def put(self, path: Path, content: bytes | None) -> None:
        """Give a file other content before the run, or with None hide it."""
        real = self.resolve(str(path))
        if content is None:
            return self._hide(real)
        self._make_parents(real)
        with _open(self._upper + real, "wb") as file:
            file.write(content)
        # Python would take the original's cached bytecode for a source of the same size and second.
        utime(self._upper + real, (_LONG_AGO, _LONG_AGO))

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """As `os.path.realpath`, in this view. Without `follow`, a link in last place is itself meant."""
        whole = path if path.startswith("/") else f"{os.getcwd()}/{path}"
        real, links, pending = "", 0, whole.removeprefix(self._upper).split("/")[::-1]
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                real = real.rpartition("/")[0] if name == ".." else real
                continue
            here = f"{real}/{name}"
            is_plain = here in self._lower_folders or here.startswith(("/dev/", "/proc/"))
            if is_plain or not (pending or follow):
                real = here
            elif stat.S_ISLNK(mode := _mode(where := self.for_reading(here))):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = readlink(where).removeprefix(self._upper)
                real = "" if target.startswith("/") else real
                pending += target.split("/")[::-1]
            else:
                real = here
                if stat.S_ISDIR(mode) and where == here:
                    self._lower_folders.add(here)
        return real or "/"

    def is_shared(self, real: str) -> bool:
        return f"{real}/".startswith(self.shared)

    def for_reading(self, real: str) -> str:
        if self.is_shared(real):
            return real
        mode = _mode(self._upper + real)
        is_merged = stat.S_ISDIR(mode) and stat.S_ISDIR(_mode(real))
        return self._upper + real if (mode and not is_merged) or self._is_hidden(real) else real

    def for_writing(self, real: str, *, keep: bool = True) -> str:
        """Where to write instead. With `keep`, what the file holds is copied there first."""
        source = self.for_reading(real)
        mode = _mode(source)
        if self.is_shared(real) or stat.S_IFMT(mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR):
            return source
        if not stat.S_ISDIR(_mode(self.for_reading(os.path.dirname(real)))):
            raise _error(errno.ENOENT, real)
        self._make_parents(real)
        if mode and not _mode(self._upper + real):
            _copy_entry(source, self._upper + real, keep=keep)
        return self._upper + real

    def is_changed(self, folder: str) -> bool:
        """Whether a folder's entries may differ from those on disk."""
        if self.is_shared(folder):
            return False
        is_touched = _mode(self._upper + folder) or self._is_hidden(folder)
        return bool(is_touched) or any(path.startswith(folder) for path in self._deleted)

    def names_in(self, folder: str) -> list[str]:
        where = self.for_reading(folder)
        if where != folder or not self.is_changed(folder):
            return listdir(where)
        names = [name for name in listdir(folder) if not self._is_hidden(os.path.join(folder, name))]
        with suppress(FileNotFoundError):
            names += listdir(self._upper + folder)
        return list(dict.fromkeys(names))

    def remove(self, real: str, *, is_folder: bool) -> None:
        mode = lstat(self.for_reading(real)).st_mode
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, real)
        if is_folder and self.names_in(real):
            raise _error(errno.ENOTEMPTY, real)
        with suppress(FileNotFoundError):
            (remove_folder if is_folder else unlink)(real if self.is_shared(real) else self._upper + real)
        self._hide(real)

    def move(self, source: str, target: str) -> None:
        self._copy_tree(source)
        if source != target:
            if stat.S_ISDIR(_mode(self.for_reading(target))) and self.names_in(target):
                raise _error(errno.ENOTEMPTY, target)
            rename(self.for_writing(source), self.for_writing(target, keep=False))
            self._hide(source)

    def _copy_tree(self, real: str) -> None:
        is_folder = stat.S_ISDIR(lstat(self.for_reading(real)).st_mode)
        self.for_writing(real)
        for name in self.names_in(real) if is_folder else ():
            self._copy_tree(os.path.join(real, name))

    def _make_parents(self, real: str) -> None:
        folder = self._upper
        for name in os.path.dirname(real).split("/"):
            with suppress(FileExistsError):
                mkdir(folder := os.path.join(folder, name))

    def _hide(self, real: str) -> None:
        self._lower_folders.clear()
        if _mode(real) and not self.is_shared(real):
            log = open_descriptor(self._deletions, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.write(log, os.fsencode(real) + b"/\0")
            os.close(log)

    def _is_hidden(self, real: str) -> bool:
        with suppress(FileNotFoundError):
            if lstat(self._deletions).st_size != self._deletions_read:
                with _open(self._deletions, "rb") as log:
                    entries = log.read()
                self._deleted = tuple(os.fsdecode(entries).split("\0")[:-1])
                self._deletions_read = len(entries)
        return f"{real}/".startswith(self._deleted)


def _mode(path: str) -> int:
    try:
        return lstat(path).st_mode
    except OSError:
        return 0


def _copy_entry(source: str, target: str, *, keep: bool) -> None:
    mode = _mode(source)
    if stat.S_ISDIR(mode):
        mkdir(target)
    elif stat.S_ISLNK(mode):
        symlink(readlink(source), target)
    else:
        with _open(target, "wb") as copy:
            if keep:
                with _open(source, "rb") as original:
                    shutil.copyfileobj(original, copy)
            os.fchmod(copy.fileno(), stat.S_IMODE(mode))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
