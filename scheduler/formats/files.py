"""Reading and writing files, with an `Error` that names the file whenever that fails."""

import errno
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

from google.protobuf.message import DecodeError

from devices.errors import Code, Error, invalid
from scheduler.formats.wire import Malformed

CleaningUp = Callable[[Callable[[], None]], AbstractContextManager[object]]

_MAX_BYTES_HASHED = 4 << 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MAX_LFS_POINTER_BYTES = 1024
_CODES = {
    errno.ENOENT: Code.NOT_FOUND,
    errno.ENOTDIR: Code.NOT_FOUND,
    errno.ENAMETOOLONG: Code.NOT_FOUND,
    errno.ELOOP: Code.NOT_FOUND,
    errno.EACCES: Code.PERMISSION_DENIED,
    errno.EPERM: Code.PERMISSION_DENIED,
    errno.EROFS: Code.PERMISSION_DENIED,
    errno.ENOSPC: Code.RESOURCE_EXHAUSTED,
}


def quoted(path: Path) -> str:
    """A path as messages show it: on one line, whatever it holds."""
    return f"{os.fspath(path)!r:.500}"


@contextmanager
def accessing(path: Path, verb: str = "read") -> Iterator[None]:
    """Turn an OSError within the block into an Error that names the file."""
    try:
        yield
    except OSError as error:
        code = _CODES.get(error.errno or 0, Code.UNKNOWN)
        raise Error(code, f"Cannot {verb} {quoted(path)}: {error.strerror}.") from None


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Report bytes that break their format as damage to `what`."""
    try:
        yield
    except (DecodeError, Malformed) as error:
        cause = error if isinstance(error, Malformed) else "its protobuf does not parse"
        raise Error(
            Code.DATA_LOSS, f"{what} is truncated or damaged: {cause}. Copy or export it again."
        ) from None


class File:
    """A regular file that holds its own content. It is open only while it is being read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with accessing(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Merely opening a pipe can wait for ever.
            raise invalid(f"{self} is a folder, pipe, socket or device, not a regular file.")
        self.size = status.st_size
        self.version = status.st_ino, status.st_size, status.st_mtime_ns
        if self.size <= _MAX_LFS_POINTER_BYTES and self.read(0, self.size).startswith(_LFS_POINTER):
            raise Error(
                Code.DATA_LOSS,
                f"{self} is a Git LFS pointer, not the file that it stands for. "
                "Run `git lfs pull` in its repository.",
            )

    def read(self, offset: int, size: int) -> bytes:
        """The bytes of this range that lie within the file."""
        if offset >= self.size:
            return b""
        with accessing(self.path), self.path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(min(size, self.size - offset))

    def __str__(self) -> str:
        return quoted(self.path)


def stamp_of(path: Path) -> Hashable:
    """A fingerprint of a file, which changes if it is replaced, or None if there is no file.

    A checkpoint's index has a checksum of each tensor, so its contents stand for the data too.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES_HASHED:
            return status.st_size, status.st_mtime_ns
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None


@contextmanager
def writing(path: Path, cleaning_up: CleaningUp = nullcontext) -> Iterator[IO[bytes]]:
    """Write a file atomically: a draft takes the path only once it is complete.

    `cleaning_up` is given the function that removes the draft, to call if a signal comes.
    """
    with accessing(path, "write"):
        if is_stream(path):  # zipfile seeks, which a device such as /dev/null only pretends to do.
            with tempfile.TemporaryFile() as whole:
                yield whole
                whole.seek(0)
                number = _descriptor(path)  # Opened anew, a file would lose what it holds.
                stream = path.open("wb") if number is None else os.fdopen(os.dup(number), "wb")
                with stream:
                    shutil.copyfileobj(whole, stream)
            return
        target = Path(os.path.realpath(path))  # A link is kept, and its target is replaced.
        draft = target.with_name(f".trioflow-{secrets.token_hex(8)}")
        remove_draft = partial(draft.unlink, missing_ok=True)
        with cleaning_up(remove_draft), ExitStack() as stack:
            stack.callback(remove_draft)
            with draft.open("x+b") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
            draft.replace(target)


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device or an open file, which must not be replaced."""
    try:
        return not stat.S_ISREG(path.stat().st_mode) or _descriptor(path) is not None
    except FileNotFoundError:
        return False


def _descriptor(path: Path) -> int | None:
    """The number of the open file that an existing path stands for, as /dev/stdout does for 1."""
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)
