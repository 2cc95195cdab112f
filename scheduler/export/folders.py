"""Put a SavedModel's folder in place, whole, without destroying anything else."""

import ctypes
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from devices.errors import Code, Error, invalid
from scheduler.formats.files import accessing, quoted
from scheduler.formats.reading import holds_saved_model

# What a new model supersedes. All else in the folder is the user's, assets included.
_MODEL_PART = re.compile(
    r"saved_model\.pb(txt)?|fingerprint\.pb|keras_metadata\.pb|debug/saved_model_debug_info\.pb"
    r"|variables/variables\.(index|data-\d{5}-of-\d{5})"
)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's. macOS's RENAME_SWAP is 2 as well.
_NO_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def destination(path: str | os.PathLike[str]) -> Path:
    """The folder's absolute path, since the working directory may change during a save."""
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise invalid(f"A SavedModel is saved to the path of a folder, not to {path!r:.200}.")
    with accessing(Path(name), "write"):
        return Path(name).absolute()


@contextmanager
def replacing(path: Path, check_cancelled: Callable[[], None]) -> Iterator[Path]:
    """An empty folder beside `path`, which takes its place if the block ends well."""
    with accessing(path, "write"), ExitStack() as undo:
        target = Path(os.path.realpath(path))  # A link stays, and what it names is replaced.
        _require_replaceable(target)
        check_cancelled()
        created = [parent for parent in reversed(target.parents) if not parent.exists()]
        for parent in created:
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
        (draft := _beside(target, "new")).mkdir()
        with ExitStack() as discard:
            discard.callback(_remove, draft)
            try:
                yield draft
            except Error as error:  # The draft is no name that the user knows.
                raise Error(error.code, error.message.replace(draft.name, target.name)) from None
            check_cancelled()
            _sync(*draft.rglob("*"), draft)
            check_cancelled()
            working, old = _working_directory(), _commit(draft, target)
            discard.pop_all()
        try:
            _sync(target.parent, *(parent.parent for parent in created))
            if working and working.is_relative_to(target):
                os.chdir(working)  # The same path, which is another folder now.
            if old:
                _retire(old, target)
        except OSError as error:
            left = f" What it replaced is left in {quoted(old)}." if old else ""
            raise Error(
                Code.UNKNOWN,
                f"The model is saved in {quoted(target)}, but finishing up failed: "
                f"{error.strerror}.{left}",
            ) from None


def _working_directory() -> Path | None:
    with suppress(FileNotFoundError):
        return Path.cwd()
    return None


def _require_replaceable(target: Path) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir() or (any(target.iterdir()) and not holds_saved_model(target)):
        raise Error(
            Code.ALREADY_EXISTS,
            f"{quoted(target)} exists and is not a SavedModel, so it is left as it is. "
            "Save to a new or empty folder.",
        )
    if target.is_mount():
        raise invalid(f"{quoted(target)} is a mount point. Save to a folder inside it.")
    if not os.access(target, os.W_OK):
        raise Error(Code.PERMISSION_DENIED, f"Cannot write {quoted(target)}: it is read-only.")


def _commit(draft: Path, target: Path) -> Path | None:
    """Move the draft into place. Return where the old model is now, if there was one."""
    if target.is_dir():
        shutil.copymode(target, draft)
    try:
        draft.rename(target)  # A rename can replace an empty folder, and nothing else.
        return None
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    _require_replaceable(target)
    _link_users_files(target, draft)
    if _exchange(draft, target):
        return draft
    old = target.rename(_beside(target, "old"))
    try:
        draft.rename(target)
    except OSError:
        old.rename(target)
        raise
    return old


def _users_entries(model: Path, folder: Path) -> list[Path]:
    """What lies in one of a model's folders and is no part of the model."""
    return [
        entry
        for entry in folder.iterdir()
        if _is_folder(entry) or not _MODEL_PART.fullmatch(entry.relative_to(model).as_posix())
    ]


def _link_users_files(old: Path, draft: Path) -> None:
    """Link the user's files into the draft, so that they never vanish from the path."""
    folders = [old]
    for folder in folders:  # The list grows as it is walked.
        for entry in _users_entries(old, folder):
            copy = draft / entry.relative_to(old)
            if _is_folder(entry):
                copy.mkdir(exist_ok=True)
                folders.append(entry)
            elif not (entry.is_symlink() and copy == draft / "variables"):
                os.link(entry, copy, follow_symlinks=False)
    for folder in reversed(folders):
        _sync(copy := draft / folder.relative_to(old))
        shutil.copymode(folder, copy)


def _retire(old: Path, new: Path) -> None:
    """Remove the old model. A file that the user wrote there since it was linked moves over."""
    folders = [old]
    for folder in folders:
        _make_writable(folder)
        for entry in _users_entries(old, folder):
            copy = new / entry.relative_to(old)
            if _is_folder(entry):
                copy.mkdir(exist_ok=True)
                folders.append(entry)
            elif not _is_folder(copy) and not _is_same_file(entry, copy):
                entry.replace(copy)
    _remove(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, unless the system or the file system can't."""
    libc = ctypes.CDLL(None, use_errno=True)
    a, b = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(a, b, _RENAME_EXCHANGE)
    else:
        return False
    if failed and (number := ctypes.get_errno()) not in _NO_EXCHANGE:
        raise OSError(number, os.strerror(number))
    return not failed


def _beside(target: Path, role: str) -> Path:
    return target.with_name(f".trioflow-{role}-{secrets.token_hex(8)}")


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_same_file(first: Path, second: Path) -> bool:
    return os.path.lexists(second) and os.path.samestat(first.lstat(), second.lstat())


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _make_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        folder.chmod(stat.S_IRWXU)


def _remove(tree: Path) -> None:
    for folder, _, _ in os.walk(tree):
        _make_writable(Path(folder))
    shutil.rmtree(tree)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
