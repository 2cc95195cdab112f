"""TensorFlow Serving's REST and gRPC APIs, as an ASGI app and as a server for it."""

from devices.errors import missing_extra

try:
    from scheduler.serving.app import App
except ModuleNotFoundError as missing:
    raise missing_extra("Serving needs", "serve", missing) from None

from scheduler.batching.settings import Batching
from scheduler.serving.servable import Endpoint
from scheduler.serving.settings import ModelConfig

__all__ = ["App", "Batching", "Endpoint", "ModelConfig"]
