"""What Linux says of this machine and this process."""

import re
import time
from pathlib import Path

QUIET_SECONDS = 0.02
MAX_SETTLING_SECONDS = 5


def cpu_model() -> str:
    return _field("/proc/cpuinfo", "model name") or "an unnamed CPU"


def peak_bytes(process: int | str = "self") -> int:
    """The peak resident size. Not from `getrusage`, whose figure starts at the parent's."""
    return int(_field(f"/proc/{process}/status", "VmHWM").removesuffix("kB")) * 1024


def resident_bytes(process: int | str = "self") -> int:
    return int(_field(f"/proc/{process}/status", "VmRSS").removesuffix("kB")) * 1024


def reset_peak_bytes() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def settle() -> None:
    """Wait until this process's thread pools stop spinning, as they would slow the next one."""
    for _ in range(round(MAX_SETTLING_SECONDS / QUIET_SECONDS)):
        before = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - before < QUIET_SECONDS / 20:
            return
    raise RuntimeError(f"It still uses the CPU {MAX_SETTLING_SECONDS} s after its last call.")


def _field(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return found[1] if found else ""
