"""A version of a script: its command line, and the files that it sees in place of those on disk."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchtidy.capture.script import check_readable
from torchtidy.errors import TorchtidyError

_REGULAR_FILES = (b"100644", b"100755")


@dataclass(frozen=True)
class Version:
    command: Sequence[str]  # the script, or `-m` and a module, and then its arguments
    files: Mapping[Path, bytes | None] = field(default_factory=dict)  # None hides a file
    environment: Mapping[str, str] = field(default_factory=dict)
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or shlex.join(self.command)

    @classmethod
    def of(cls, words: Sequence[str]) -> "Version":
        """From a command line, which may begin with `NAME=value` and with `python`."""
        command, environment = list(words), {}
        while command and "=" in command[0] and command[0].partition("=")[0].isidentifier():
            name, _, value = command.pop(0).partition("=")
            environment[name] = value
        if command[:1] in (["python"], ["python3"]):
            del command[0]
        if command in ([], ["-m"]):
            raise TorchtidyError("name a script, or a module after -m")
        if command[0] != "-m":
            command[0] = os.path.expanduser(command[0])
            check_readable(Path(command[0]))
        return cls(command, environment=environment, label=shlex.join(words))

    @classmethod
    def parse(cls, line: str) -> "Version":
        try:
            words = [line] if os.path.isfile(line) else shlex.split(line)
        except ValueError as error:
            raise TorchtidyError(f"cannot read the command line {line!r}: {error}") from None
        return cls.of(words)

    def at(self, ref: str) -> "Version":
        """With the tracked files as a git commit has them. Untracked ones, such as data, stay as they are."""
        root = Path(os.fsdecode(_git(Path.cwd(), "rev-parse", "--show-toplevel").rstrip(b"\n")))
        try:
            commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
        except TorchtidyError:
            raise TorchtidyError(f"git knows no commit {ref!r}") from None
        fields = _git(root, "diff-index", "-z", "--no-renames", "--ignore-submodules", commit).split(b"\0")
        files: dict[Path, bytes | None] = {}
        for header, name in zip(fields[::2], fields[1::2], strict=False):
            if header.endswith(b"A"):
                files[root / os.fsdecode(name)] = None
            elif header[1:].startswith(_REGULAR_FILES):
                files[root / os.fsdecode(name)] = _git(root, "cat-file", "--filters", commit + b":" + name)
        script = Path(self.command[0]).resolve()
        if script.is_file() and script.is_relative_to(root) and not _git(root, "ls-tree", commit, script):
            files.pop(script, None)  # a new script can drive the old code
        return Version(self.command, files, self.environment, f"{self.name} at {ref}")


def _git(folder: Path, *arguments: str | bytes | Path) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        raise TorchtidyError("--against needs git, which is not on the PATH") from None
    if done.returncode:
        raise TorchtidyError(f"git: {os.fsdecode(done.stderr).strip().removeprefix('fatal: ')}")
    return done.stdout
