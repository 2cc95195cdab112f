"""What to serve and how, from Python or from TensorFlow Serving's configuration files."""

import logging
import math
import os
import re
import ssl
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from attrs import field, frozen

from devices.errors import Code, Error, invalid
from scheduler.batching.settings import Batching, at_least
from scheduler.formats.files import quoted
from scheduler.formats.serving import messages
from scheduler.passes.place import Placement
from scheduler.runtime.cluster import Cluster
from scheduler.runtime.executable import Precision, check_precision

log = logging.getLogger("trioflow.serving")


BATCHING_FILE_NAME = "batching_params.pbtxt"  # In a version's folder.
_MIN_SECONDS = 1e-3


def _local(path: str | os.PathLike[str]) -> Path:
    if re.match(r"\w+://", os.fspath(path)):
        raise Error(
            Code.UNIMPLEMENTED,
            f"Cannot serve {os.fspath(path)!r}: models are read from folders. Copy or mount it.",
        )
    return Path(path).absolute()


@frozen
class ModelConfig:
    """A folder of numbered versions, or one SavedModel, and which versions to serve."""

    base_path: Path = field(converter=_local)
    latest: float = field(default=1, kw_only=True, validator=at_least(1))  # math.inf for all.
    versions: Collection[int] = field(default=(), kw_only=True)  # They override `latest`.
    labels: Mapping[str, int] = field(factory=dict, kw_only=True)


def _names(devices: str | Sequence[str]) -> Sequence[str]:
    names = [devices] if isinstance(devices, str) else devices
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise invalid(
            f"devices must be names, such as ['CPU:0'], since each version gets devices of its "
            f"own; not {devices!r:.80}."
        )
    return names


def _is_for_a_server(_: object, __: object, context: ssl.SSLContext | None) -> None:
    if context is not None and (
        not isinstance(context, ssl.SSLContext) or context.protocol == ssl.PROTOCOL_TLS_CLIENT
    ):
        raise invalid(
            "ssl_context must be a server's, as from ssl.create_default_context("
            f"ssl.Purpose.CLIENT_AUTH); not {context!r:.80}."
        )


def _suits_jit(settings: "Settings", _: object, precision: object) -> None:
    check_precision(precision, settings.jit)


def _fits_32_bits(_: object, __: object, streams: int) -> None:
    if not isinstance(streams, int) or streams >= 2**32:
        raise invalid(f"max_concurrent_streams must be a whole number below 2**32, not {streams}.")


@frozen(kw_only=True)
class Settings:
    """`App`'s keywords. Times are in seconds, and math.inf means never."""

    devices: Sequence[str] = field(default=("CPU:0",), converter=_names)
    cluster: Cluster | None = None
    placement: Placement | None = None
    jit: bool = True
    precision: Precision = field(default=None, validator=_suits_jit)
    tags: Sequence[str] | None = None
    batching: Batching | None = None
    per_model_batching: bool = False
    warm_up: bool = True
    warm_up_iterations: int = field(default=1, validator=at_least(1))
    max_num_load_retries: int | None = field(default=None, validator=at_least(0))
    load_retry_interval: float | None = field(default=None, validator=at_least(0))
    tensor_content: bool = False
    check_method_names: bool = False
    access_log: bool = False
    cors: bool = False
    poll_interval: float = field(default=1, validator=at_least(_MIN_SECONDS))
    config_poll_interval: float = field(default=math.inf, validator=at_least(_MIN_SECONDS))
    rest_timeout: float = field(default=30, validator=at_least(_MIN_SECONDS))
    client_timeout: float = field(default=10, validator=at_least(_MIN_SECONDS))
    shutdown_timeout: float = field(default=30, validator=at_least(0))
    max_running_requests: int | None = field(default=None, validator=at_least(1))
    max_queued_requests: int | None = field(default=None, validator=at_least(0))
    max_message_bytes: int = field(default=64 << 20, validator=at_least(1))
    max_tensor_bytes: int = field(default=1 << 30, validator=at_least(1))
    metrics_paths: Collection[str] = ("/metrics", "/monitoring/prometheus/metrics")

    ssl_context: ssl.SSLContext | None = field(default=None, validator=_is_for_a_server)
    plain_rest_port: int | None = None  # It has no TLS and no gRPC, whatever the other ports have.
    socket_path: str | os.PathLike[str] | None = None

    # These are for HTTP/2. By default, a connection may idle for 12 times `client_timeout`.
    max_concurrent_streams: int = field(default=128, validator=[at_least(1), _fits_32_bits])
    max_connection_idle: float | None = field(default=None, validator=at_least(_MIN_SECONDS))
    max_connection_age: float = field(default=math.inf, validator=at_least(_MIN_SECONDS))
    max_connection_age_grace: float = field(default=math.inf, validator=at_least(0))
    keepalive_time: float = field(default=7200, validator=at_least(_MIN_SECONDS))
    keepalive_timeout: float = field(default=20, validator=at_least(_MIN_SECONDS))


def read_model_configs(path: Path) -> dict[str, ModelConfig]:
    server_config = messages.read_text(messages.ModelServerConfig, path)
    # An empty list is an order to serve nothing, but an empty file may be one half written.
    if not server_config.HasField("model_config_list"):
        raise invalid(f"{quoted(path)} has no model_config_list.")
    configs: dict[str, ModelConfig] = {}
    for model in server_config.model_config_list.config:
        if not (model.name and model.base_path):
            raise invalid(f"Each config in {quoted(path)} needs a name and a base_path.")
        where = f"The model {model.name!r} in {quoted(path)}"
        if model.name in configs:
            raise invalid(f"{where} is listed twice.")
        if model.model_platform not in ("", "tensorflow"):
            raise invalid(f"{where} has the platform {model.model_platform!r}, not 'tensorflow'.")
        policy = model.model_version_policy
        if policy.HasField("specific") and not policy.specific.versions:
            raise invalid(f"{where} asks for specific versions, and lists none.")
        configs[model.name] = ModelConfig(
            model.base_path,
            latest=math.inf if policy.HasField("all") else policy.latest.num_versions or 1,
            versions=tuple(policy.specific.versions),
            labels=dict(model.version_labels),
        )
    return configs


def read_batching(path: Path) -> Batching:
    fields = messages.read_text(messages.BatchingParameters, path).ListFields()
    given = {described.name: getattr(value, "value", value) for described, value in fields}
    if ignored := [name for name in given if not hasattr(Batching, name)]:
        log.warning("These fields of %s do nothing here: %s", quoted(path), ", ".join(ignored))
    try:
        return Batching(**{name: value for name, value in given.items() if name not in ignored})
    except Error as error:
        raise error.at(source=quoted(path)) from None


def read_metrics_paths(path: Path) -> list[str]:
    prometheus = messages.read_text(messages.MonitoringConfig, path).prometheus_config
    return [prometheus.path or "/monitoring/prometheus/metrics"] if prometheus.enable else []
