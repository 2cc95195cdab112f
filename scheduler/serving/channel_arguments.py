"""gRPC's channel arguments, as the server's settings."""

import math

from devices.errors import invalid
from scheduler.serving.settings import log

_INT_MAX = 2**31 - 1  # As a time, gRPC takes this to mean never.
_TIMES = {
    "grpc.max_connection_age_ms": "max_connection_age",
    "grpc.max_connection_age_grace_ms": "max_connection_age_grace",
    "grpc.max_connection_idle_ms": "max_connection_idle",
    "grpc.keepalive_time_ms": "keepalive_time",
    "grpc.keepalive_timeout_ms": "keepalive_timeout",
}
_LIMITS = {
    "grpc.max_concurrent_streams": "max_concurrent_streams",
    "grpc.max_receive_message_length": "max_message_bytes",
}


def parse_channel_arguments(text: str) -> dict[str, float]:
    """Turn `name=value,...` into keywords of `Settings`, and log the names that have none."""
    settings, ignored = dict[str, float](), []
    for argument in filter(None, map(str.strip, text.split(","))):
        name, equals, value = map(str.strip, argument.partition("="))
        if not equals:
            raise invalid(f"The gRPC channel argument {name!r} needs a value, as in {name}=1.")
        if name not in _TIMES | _LIMITS:
            ignored.append(name)
            continue
        try:
            number = int(value)
        except ValueError:
            raise invalid(f"{name} must be a whole number, not {value!r}.") from None
        if name in _LIMITS:
            settings[_LIMITS[name]] = _INT_MAX if number == -1 else number
        else:
            settings[_TIMES[name]] = math.inf if number >= _INT_MAX else number / 1e3
    if ignored:
        log.warning("These gRPC channel arguments do nothing here: %s", ", ".join(ignored))
    return settings
