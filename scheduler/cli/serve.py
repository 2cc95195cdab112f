"""`trioflow serve`: TensorFlow Serving's APIs, with its flags."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from scheduler.cli.importing import import_ops
from scheduler.cli.options import (
    F,
    cluster_option,
    devices_option,
    ops_option,
    placement_option,
    precision_option,
)

# These flags of TensorFlow Serving's tune parts that this server lacks, or turn on what is always
# on here. They are accepted so that a command line can move over as it is.
_IGNORED_SWITCHES = """allow_version_labels_for_unavailable_models enable_grpc_healthcheck_service
enable_profiler flush_filesystem_caches prefer_tflite_model
remove_unused_fields_from_bundle_metagraph skip_initialize_tpu xla_cpu_compilation_enabled
xla_gpu_compilation_enabled""".split()
_IGNORED_VALUES = """grpc_max_threads mixed_precision num_load_threads
num_tflite_interpreters_per_pool num_tflite_pools num_unload_threads per_process_gpu_memory_fraction
platform_config_file rest_api_num_threads tensorflow_session_config_file
thread_pool_factory_config_file""".split()

_PORT = click.IntRange(0, 65535)


def _file(text: str) -> Path | None:
    """An empty flag is unset, since launch scripts fill flags from variables that may be."""
    return Path(text) if text else None


_FILE = click.types.FuncParamType(_file)


def _switch(
    name: str, help: str, default: bool = False, *, setting: str | None = None
) -> Callable[[F], F]:
    """A flag, as `--name` or `--name=false`. It never takes the next word, which may be MODEL."""
    names = [name, setting] if setting else [name]
    return click.option(*names, type=bool, metavar="[=BOOL]", default=default, help=help)


def _limit(name: str, help: str, lowest: int = 1) -> Callable[[F], F]:
    return click.option(name, type=click.IntRange(lowest), metavar="N", help=help)


def _seconds(name: str, setting: str, help: str, unit: float = 1) -> Callable[[F], F]:
    """An option for a time. Zero or less means never, as in TensorFlow Serving."""

    def convert(context: click.Context, _: click.Parameter, given: float | None) -> float | None:
        return given if given is None else math.inf if given <= 0 else given * unit

    return click.option(name, setting, type=float, metavar="N", callback=convert, help=help)


def _count(*names: str, help: str) -> Callable[[F], F]:
    """An option for a number. Zero or less means the default, as in TensorFlow Serving."""

    def convert(context: click.Context, _: click.Parameter, given: int | None) -> int | None:
        return given if given and given > 0 else None

    return click.option(*names, type=int, metavar="N", callback=convert, help=help)


def _tags(context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [tag for text in given for tag in map(str.strip, text.split(",")) if tag]


def _microseconds(context: click.Context, _: click.Parameter, given: int | None) -> float | None:
    return given and max(given, 0) / 1e6


def _refuse_alts(context: click.Context, _: click.Parameter, is_asked_for: bool) -> None:
    if is_asked_for:
        raise click.BadParameter("there is no ALTS here, and the ports would be open without it.")


def _set_parallelism(options: dict[str, Any]) -> None:
    """Turn TensorFlow's thread counts into native threads and devices, within the usable cores."""
    from devices.cores import usable_cores

    both, cores = options.pop("tensorflow_session_parallelism", None), usable_cores()
    if threads := options.pop("tensorflow_intra_op_parallelism", both):
        os.environ["TRIOFLOW_NUM_THREADS"] = str(min(threads, cores))
    if count := options.pop("tensorflow_inter_op_parallelism", both):
        options.setdefault("devices", [f"CPU:{number}" for number in range(min(count, cores))])


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {name for p in self.params if p.type is click.BOOL for name in p.opts}
        return super().parse_args(ctx, [f"{a}=true" if a in switches else a for a in args])


@click.command(cls=_Command)
@click.argument("path", metavar="[MODEL]", required=False)
@click.option("--model_name", metavar="NAME", default="default", help="Default: default.")
@click.option("--model_base_path", metavar="FOLDER", help="The same as MODEL.")
@click.option("--model_config_file", type=_FILE, metavar="FILE", help="Models, in place of MODEL.")
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", help="Default: 127.0.0.1.")
@click.option("--port", type=_PORT, metavar="N", default=8500, help="Default: 8500. 0: any free.")
@click.option(
    "--rest_api_port", type=_PORT, metavar="N", default=8501, help="Default: 8501. 0: no."
)
@click.option(
    "--grpc_socket_path", "socket_path", type=_FILE, metavar="FILE", help="A Unix socket too."
)
@click.option("--ssl_config_file", type=_FILE, metavar="FILE", help="A key and certificates.")
@click.option("--grpc_channel_arguments", metavar="NAME=N,...", help="Such as a connection's age.")
@_switch("--rest_api_enable_cors_support", "Let any web page call the server.", setting="cors")
@ops_option
@devices_option
@cluster_option
@placement_option
@_switch("--jit", "Run native code; with =false, NumPy alone.", default=True)
@precision_option
@_count("--tensorflow_intra_op_parallelism", help="Threads for one op. Default: the cores.")
@_count("--tensorflow_inter_op_parallelism", help="CPU devices, without --devices. Default: 1.")
@_count("--tensorflow_session_parallelism", help="Both of those.")
@click.option(
    "--saved_model_tags",
    "tags",
    metavar="TAG,...",
    multiple=True,
    callback=_tags,
    help="Default: the only set, or serve.",
)
@_switch("--enable_batching", "Run requests of the same trailing shapes together.")
@click.option("--batching_parameters_file", type=_FILE, metavar="FILE", help="For batching.")
@_switch(
    "--enable_per_model_batching_parameters",
    "Batch each version by its own batching_params.pbtxt.",
    setting="per_model_batching",
)
@_switch("--enable_model_warmup", "Warm a version before it serves. Default: true.", True)
@_count("--num_request_iterations_for_warmup", "warm_up_iterations", help="Default: 1.")
@_limit("--max_num_load_retries", "For files that have not changed. Default: no limit.", 0)
@click.option(
    "--load_retry_interval_micros",
    "load_retry_interval",
    type=int,
    metavar="N",
    callback=_microseconds,
    help="Default: pauses that double up to a minute.",
)
@_switch(
    "--enable_serialization_as_tensor_content",
    "Answer gRPC's Predict with tensor_content.",
    setting="tensor_content",
)
@_switch(
    "--enable_signature_method_name_check",
    "Refuse a signature whose method_name is another method's.",
    setting="check_method_names",
)
@_switch("--access_log", "Log a line for every request.")
@click.option("--monitoring_config_file", type=_FILE, metavar="FILE", help="The metrics' path.")
@_seconds("--rest_api_timeout_in_ms", "rest_timeout", "A REST deadline. Default: 30000.", 1e-3)
@_seconds("--client_timeout_in_ms", "client_timeout", "For a stalled client. Default: 10000.", 1e-3)
@_seconds("--shutdown_timeout_in_ms", "shutdown_timeout", "After SIGTERM. Default: 30000.", 1e-3)
@_seconds("--file_system_poll_wait_seconds", "poll_interval", "For new versions. Default: 1.")
@_seconds("--model_config_file_poll_wait_seconds", "config_poll_interval", "Default: 0, never.")
@_limit("--max_running_requests", "For each version. Default: all that are not refused.")
@_limit("--max_queued_requests", "For each version; more are refused. Default: 256.", 0)
@_limit("--max_message_bytes", "For a request, and for its outputs. Default: 64 MiB.")
@_limit("--max_tensor_bytes", "For the tensors that a request holds at once. Default: 1 GiB.")
@click.option(
    "--use_alts_credentials", type=bool, callback=_refuse_alts, expose_value=False, hidden=True
)
@click.version_option(package_name="trioflow", message="trioflow %(version)s")
def serve(
    path: str | None,
    model_name: str,
    model_base_path: str | None,
    model_config_file: Path | None,
    host: str,
    port: int,
    rest_api_port: int,
    ssl_config_file: Path | None,
    grpc_channel_arguments: str | None,
    ops: tuple[str, ...],
    enable_batching: bool,
    batching_parameters_file: Path | None,
    enable_model_warmup: bool,
    monitoring_config_file: Path | None,
    **options: Any,
) -> None:
    """Serve models over TensorFlow Serving's REST and gRPC APIs.

    MODEL is a folder of numbered versions, or one SavedModel or its archive. Each port speaks
    both protocols.
    """
    from scheduler.serving import App, Batching, settings
    from scheduler.serving.channel_arguments import parse_channel_arguments
    from scheduler.serving.tls import read_ssl_config

    if not (path or model_base_path or model_config_file):
        raise click.UsageError("Give MODEL, --model_base_path or --model_config_file.")
    if path and (model_base_path or model_config_file):
        raise click.UsageError("Give MODEL, or else --model_base_path or --model_config_file.")
    if batching_parameters_file and not enable_batching:
        raise click.UsageError("--batching_parameters_file needs --enable_batching.")
    given = {name: value for name, value in options.items() if value not in (None, [])}
    names = sorted(given.keys() & {*_IGNORED_SWITCHES, *_IGNORED_VALUES})
    if ignored := [f"--{name}" for name in names if given.pop(name) != ""]:
        settings.log.warning("These flags do nothing here: %s", ", ".join(ignored))
    _set_parallelism(given)
    if batching_parameters_file:
        given["batching"] = settings.read_batching(batching_parameters_file)
    elif enable_batching:
        given["batching"] = Batching()
    if monitoring_config_file:
        given["metrics_paths"] = settings.read_metrics_paths(monitoring_config_file)
    given = parse_channel_arguments(grpc_channel_arguments or "") | given
    ports = [port, rest_api_port] if rest_api_port else [port]
    if ssl_config_file:
        given["ssl_context"] = read_ssl_config(ssl_config_file)
        # TensorFlow Serving's REST port has no TLS, and the probes that are aimed at it have none.
        source = click.get_current_context().get_parameter_source("rest_api_port")
        if source is not ParameterSource.DEFAULT and rest_api_port not in (0, port):
            given["plain_rest_port"] = ports.pop()
    models = model_config_file or {model_name: path or model_base_path}
    import_ops(ops)
    app = App(models, warm_up=enable_model_warmup, **given)
    app.run(host, ports)


serve.params += [click.Option([f"--{name}"], type=bool, hidden=True) for name in _IGNORED_SWITCHES]
serve.params += [click.Option([f"--{name}"], hidden=True) for name in _IGNORED_VALUES]
