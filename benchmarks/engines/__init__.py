"""What runs the workloads. Each engine has a process, which imports only that engine's library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    module: str
    function: str  # It takes an iterable of turns, and plays them all.


ENGINES = {
    "trioflow": Engine("trioflow", "play_default"),
    "numpy": Engine("trioflow", "play_numpy"),
    "tf.function": Engine("tensorflow", "play_function"),
    "session": Engine("tensorflow", "play_session"),
    "xla": Engine("tensorflow", "play_xla"),
    "onnxruntime": Engine("onnxruntime", "play"),
    "openvino": Engine("openvino", "play"),
}

# Only some sections run these.
VARIANTS = {
    "asyncio": Engine("trioflow", "play_under_asyncio"),
    "blocking": Engine("trioflow", "play_from_blocking_code"),
    "int8": Engine("trioflow", "play_int8"),
    "onnxruntime int8": Engine("onnxruntime", "play_int8"),
}

OURS = [name for name, engine in ENGINES.items() if engine.module == "trioflow"]
PEERS = [name for name in ENGINES if name not in OURS]
