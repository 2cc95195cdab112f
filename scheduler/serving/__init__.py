"""TensorFlow Serving's REST and gRPC APIs, as an ASGI app and as a server for it."""

from devices.errors import Code, Error

try:
    from scheduler.serving.app import App
except ModuleNotFoundError as missing:
    raise Error(
        Code.FAILED_PRECONDITION,
        f'Serving needs the package {missing.name!r}. Install it with: pip install ".[serve]"',
    ) from None

from scheduler.serving.offers import Endpoint
from scheduler.serving.settings import Batching, ModelConfig

__all__ = ["App", "Batching", "Endpoint", "ModelConfig"]
