"""A temporary folder that goes with the object that holds it, or with the process."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

# A process that a signal ends runs no finalizer. Its end closes the pipe that this program reads.
_WATCHDOG = "import sys; sys.stdin.read(); import shutil; shutil.rmtree(sys.argv[1], True)"


class PrivateFolder:
    """A new folder that only this user can enter. Its `path` is resolved."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="trioflow-")).resolve()
        try:
            watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WATCHDOG, self.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must not reach it.
            )
        except BaseException:
            self.path.rmdir()
            raise
        self.remove = weakref.finalize(self, _remove, self.path, watchdog, os.getpid())


def _remove(path: Path, watchdog: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves the folder to its parent.
        shutil.rmtree(path, ignore_errors=True)
        with watchdog:
            watchdog.kill()
