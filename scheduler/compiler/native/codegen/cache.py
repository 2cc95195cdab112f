"""Object code on disk. Whatever is wrong with an entry or with the folder is only a miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 64 << 20
_DIGEST_BYTES = 32
_WRITABLE_BY_OTHERS = 0o022


def private_folder(name: str) -> Path:
    """A folder that only this user can write to, since what is in it may run."""
    root = os.environ.get("TRIOFLOW_CACHE") or platformdirs.user_cache_dir("trioflow")
    folder = Path(root, name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & _WRITABLE_BY_OTHERS:
        raise PermissionError(f"{folder} is not private.")
    return folder


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    with suppress(OSError):
        path = private_folder("kernels") / key
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, content := entry[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(path)  # The entries that were used last are the last to go.
            return content
    return None


def write(key: str, content: bytes) -> None:
    with suppress(OSError):
        folder = private_folder("kernels")
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_digest(key, content) + content)
        Path(file.name).replace(folder / key)


def trim() -> None:
    """Delete the least recently used entries, down to the limit."""
    with suppress(OSError):
        entries = [(path.stat(), path) for path in private_folder("kernels").iterdir()]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink()
