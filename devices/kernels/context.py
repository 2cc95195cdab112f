"""What a kernel with a `context` parameter may reach beyond its inputs."""

import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from attrs import frozen

from devices.errors import Code, Error
from devices.kernels.type_attrs import S


@frozen(eq=False)
class Context:
    """One node's view of its model's state in one runtime."""

    store: dict[Hashable, Any]
    key: Hashable
    folder: Path | None = None

    def state(self, create: Callable[[], S]) -> S:
        """The object that this node stands for, created at first use. It outlives the run.

        Nodes with a `shared_name` attr get the same object for the same device, container and
        name. Any other node has one of its own.
        """
        if self.key not in self.store:
            self.store[self.key] = create()
        state: S = self.store[self.key]
        return state

    def readable(self, name: bytes) -> Path:
        """The path that a graph asks to read, provided that it is inside the model's folder."""
        return confined(Path(os.fsdecode(name)), self.folder)


def confined(path: Path, folder: Path | None) -> Path:
    """Resolve `path`, links and all, and refuse it unless it lies in the resolved `folder`.

    A link in the folder to a blob of its Hugging Face cache is the model's own file.
    """
    if folder is not None and "\0" not in str(path):
        resolved = Path(os.path.realpath(folder / path))
        if resolved.is_relative_to(folder):
            return resolved
        link = Path(os.path.realpath((folder / path).parent), path.name)
        if link.is_relative_to(folder) and link.is_symlink() and _is_blob(resolved, folder):
            return link  # The blob's own path would not pass this check again.
    raise Error(
        Code.PERMISSION_DENIED,
        f"The model asks to read {str(path)!r}, which is outside its SavedModel folder. "
        "Copy the file into the folder (a link is not enough), and name it there.",
    )


def _is_blob(resolved: Path, folder: Path) -> bool:
    """Whether a file is in REPO/blobs/, and the folder is in REPO/snapshots/."""
    blobs = resolved.parent
    return blobs.name == "blobs" and blobs.with_name("snapshots") in folder.parents
