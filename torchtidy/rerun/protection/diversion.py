"""Sends Python's own file functions through an overlay."""

import builtins
import errno
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from importlib.machinery import SourceFileLoader
from typing import Any, Literal

from torchtidy.rerun.protection.overlay import Overlay

Use = Literal["read", "update", "replace"]
Function = Callable[..., Any]

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def use_of(mode: str) -> Use:
    """What a mode such as "rb" or "a" does to its file."""
    return "replace" if "w" in mode else "update" if set(mode) & set("ax+") else "read"


def located(overlay: Overlay, path: Any, use: Use, *, follow: bool = True, dir_fd: int | None = None) -> Any:
    """The path to use instead. Descriptors and open files come back as they are."""
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
        return path
    real = _real(overlay, path, dir_fd, follow=follow)
    where = overlay.for_reading(real) if use == "read" else overlay.for_writing(real, keep=use == "update")
    return path if where == real and dir_fd is None and _leads_to(path, real) else where


def divert(overlay: Overlay) -> None:
    calls = _Calls(overlay)
    replacements: dict[str, Function] = {
        **dict.fromkeys(("stat", "access", "chdir", "getxattr", "listxattr"), partial(calls.on_path, "read")),
        **dict.fromkeys(("lstat", "readlink"), partial(calls.on_entry, "read")),
        **dict.fromkeys(("chmod", "chown", "utime", "truncate"), partial(calls.on_path, "update")),
        **dict.fromkeys(("setxattr", "removexattr"), partial(calls.on_path, "update")),
        **dict.fromkeys(("mkdir", "mkfifo"), partial(calls.on_entry, "replace")),
        **dict.fromkeys(("remove", "unlink"), partial(calls.remove, False)),
        **dict.fromkeys(("rename", "replace"), calls.move),
        "rmdir": partial(calls.remove, True),
        "link": calls.link,
        "symlink": calls.symlink,
        "open": calls.open_descriptor,
        "listdir": calls.listdir,
        "scandir": calls.scandir,
    }
    originals = [(getattr(os, name), call) for name, call in replacements.items() if hasattr(os, name)]
    originals += [(io.open, calls.open), (shutil.rmtree, calls.remove_tree)]
    # A partial is not bound when a class holds it, as a builtin is not.
    wrappers = {id(it): update_wrapper(partial(call, it), it) for it, call in originals}
    for support in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        support |= {wrappers[id(it)] for it in support if id(it) in wrappers}
    # Modules that are loaded already hold the functions under names of their own.
    holders: list[Any] = [it for name, it in sys.modules.items() if name != Overlay.__module__]
    for holder in (*holders, builtins, getattr(pathlib, "_NormalAccessor", None)):
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if id(value) in wrappers:
                setattr(holder, name, wrappers[id(value)])
    SourceFileLoader.get_data = lambda self, path: pathlib.Path(path).read_bytes()  # type: ignore[method-assign]


class _Calls:
    """Each takes the function that it replaces, and then that function's arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def on_path(self, use: Use, call: Function, path: Any, *args: Any, **named: Any) -> Any:
        follow, dir_fd = named.get("follow_symlinks", True), named.pop("dir_fd", None)
        return call(located(self._overlay, path, use, follow=follow, dir_fd=dir_fd), *args, **named)

    def on_entry(self, use: Use, call: Function, path: Any, *args: Any, **named: Any) -> Any:
        where = located(self._overlay, path, use, follow=False, dir_fd=named.pop("dir_fd", None))
        return call(where, *args, **named)

    def open(self, call: Function, file: Any, mode: str = "r", *args: Any, **named: Any) -> Any:
        # An opener goes through `os.open`, and its path need not be the file's.
        where = file if named.get("opener") else located(self._overlay, file, use_of(mode))
        opened = call(where, mode, *args, **named)
        if where is not file:
            raw: Any = getattr(opened, "buffer", opened)
            getattr(raw, "raw", raw).name = os.fspath(file)
        return opened

    def open_descriptor(self, call: Function, path: Any, flags: int, *args: Any, **named: Any) -> Any:
        use: Use = "replace" if flags & os.O_TRUNC else "update" if flags & _WRITING_FLAGS else "read"
        on = self.on_entry if flags & os.O_NOFOLLOW else self.on_path
        return on(use, call, path, flags, *args, **named)

    def remove(self, is_folder: bool, call: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(_real(self._overlay, path, dir_fd, follow=False), is_folder=is_folder)

    def remove_tree(
        self, call: Function, path: Any, ignore_errors: bool = False, *_: Any, **named: Any
    ) -> None:
        """`shutil.rmtree` walks by descriptors, which see only one layer."""
        try:
            real = _real(self._overlay, path, named.get("dir_fd"), follow=False)
            if os.path.islink(real):
                raise OSError(errno.ENOTDIR, "Cannot call rmtree on a symbolic link", path)
            for entry in os.scandir(real):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
            os.rmdir(real)
        except OSError:
            if not (ignore_errors or any(_) or named.get("onerror") or named.get("onexc")):
                raise

    def move(self, call: Function, src: Any, dst: Any, **folders: int | None) -> None:
        source = _real(self._overlay, src, folders.get("src_dir_fd"), follow=False)
        self._overlay.move(source, _real(self._overlay, dst, folders.get("dst_dir_fd"), follow=False))

    def link(self, call: Function, src: Any, dst: Any, **named: Any) -> None:
        # To a copy, or a write through the new name would reach the original.
        source = located(self._overlay, src, "update", dir_fd=named.get("src_dir_fd"))
        call(source, located(self._overlay, dst, "replace", follow=False, dir_fd=named.get("dst_dir_fd")))

    def symlink(self, call: Function, src: Any, dst: Any, *_: Any, **named: Any) -> None:
        call(src, located(self._overlay, dst, "replace", follow=False, dir_fd=named.get("dir_fd")))

    def listdir(self, call: Function, path: Any = None) -> Any:
        if isinstance(path, int):
            return call(path)
        names = self._overlay.names_in(_real(self._overlay, "." if path is None else path, None))
        return [*map(os.fsencode, names)] if isinstance(path, bytes) else names

    def scandir(self, call: Function, path: Any = None) -> Any:
        folder = "." if path is None else path
        if isinstance(folder, int):
            return call(path)
        real = _real(self._overlay, folder, None)
        if self._overlay.is_changed(real) or not _leads_to(folder, real):
            return _Entries([_Entry(os.fspath(folder), name) for name in os.listdir(folder)])
        return call(path)


class _Entry:
    """An `os.DirEntry`, which Python code cannot make."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _real(overlay: Overlay, path: Any, dir_fd: int | None, *, follow: bool = True) -> str:
    name = os.fsdecode(path)
    if not name:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if dir_fd is not None:
        name = os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), name)
    return overlay.resolve(name, follow=follow)


def _leads_to(path: Any, real: str) -> bool:
    """Whether the system finds the same file by this path, since it passes no link."""
    name = os.fsdecode(path)
    return ".." not in name and os.path.abspath(name) == real
