"""`trioflow serve`: TensorFlow Serving's APIs, with its flags."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from scheduler.cli.importing import import_ops
from scheduler.cli.options import (
    F,
    cluster_option,
    devices_option,
    names_option,
    ops_option,
    placement_option,
)

# These flags of TensorFlow Serving's change no answer. They are accepted so that a command line
# can move over as it is.
_IGNORED = """allow_version_labels_for_unavailable_models flush_filesystem_caches grpc_max_threads
load_retry_interval_micros max_num_load_retries num_load_threads num_unload_threads
per_process_gpu_memory_fraction rest_api_num_threads tensorflow_inter_op_parallelism
tensorflow_intra_op_parallelism tensorflow_session_parallelism""".split()

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(path_type=Path)


def _switch(name: str, help: str, default: bool = False) -> Callable[[F], F]:
    """A flag, as `--name` or `--name=false`. It never takes the next word, which may be MODEL."""
    return click.option(name, type=bool, metavar="[=BOOL]", default=default, help=help)


def _limit(name: str, help: str, lowest: int = 1) -> Callable[[F], F]:
    return click.option(name, type=click.IntRange(lowest), metavar="N", help=help)


def _seconds(name: str, setting: str, help: str, unit: float = 1) -> Callable[[F], F]:
    """An option for a time. Zero or less means never, as in TensorFlow Serving."""

    def convert(context: click.Context, _: click.Parameter, given: float | None) -> float | None:
        return given if given is None else math.inf if given <= 0 else given * unit

    return click.option(name, setting, type=float, metavar="N", callback=convert, help=help)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {name for p in self.params if p.type is click.BOOL for name in p.opts}
        switches |= {f"--{name}" for name in _IGNORED}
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
@ops_option
@devices_option
@cluster_option
@placement_option
@_switch("--jit", "Run native code; with =false, NumPy alone.", default=True)
@names_option("--saved_model_tags", "tags", metavar="TAG", help="Default: the only set, or serve.")
@_switch("--enable_batching", "Run requests of the same trailing shapes together.")
@click.option("--batching_parameters_file", type=_FILE, metavar="FILE", help="For batching.")
@_switch("--enable_model_warmup", "Warm a version before it serves. Default: true.", True)
@click.option("--monitoring_config_file", type=_FILE, metavar="FILE", help="The metrics' path.")
@_seconds("--rest_api_timeout_in_ms", "rest_timeout", "A REST deadline. Default: 30000.", 1e-3)
@_seconds("--client_timeout_in_ms", "client_timeout", "For a stalled client. Default: 10000.", 1e-3)
@_seconds("--shutdown_timeout_in_ms", "shutdown_timeout", "After SIGTERM. Default: 30000.", 1e-3)
@_seconds("--file_system_poll_wait_seconds", "poll_interval", "For new versions. Default: 1.")
@_seconds("--model_config_file_poll_wait_seconds", "config_poll_interval", "Default: 0, never.")
@_limit("--max_running_requests", "For each version. Default: all that are not refused.")
@_limit("--max_queued_requests", "For each version; more are refused. Default: 256.", 0)
@_limit("--max_message_bytes", "For a request, and for its outputs. Default: 64 MiB.")
@_limit("--max_tensor_bytes", "For a tensor whose size comes from data. Default: 1 GiB.")
def serve(
    path: str | None,
    model_name: str,
    model_base_path: str | None,
    model_config_file: Path | None,
    host: str,
    port: int,
    rest_api_port: int,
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

    if not (path or model_base_path or model_config_file):
        raise click.UsageError("Give MODEL, --model_base_path or --model_config_file.")
    if path and (model_base_path or model_config_file):
        raise click.UsageError("Give MODEL, or else --model_base_path or --model_config_file.")
    if batching_parameters_file and not enable_batching:
        raise click.UsageError("--batching_parameters_file needs --enable_batching.")
    given = {name: value for name, value in options.items() if value not in (None, [])}
    if ignored := [f"--{name}" for name in _IGNORED if given.pop(name, None)]:
        settings.log.warning("These flags do nothing here: %s", ", ".join(ignored))
    if batching_parameters_file:
        given["batching"] = settings.read_batching(batching_parameters_file)
    elif enable_batching:
        given["batching"] = Batching()
    if monitoring_config_file:
        given["metrics_paths"] = settings.read_metrics_paths(monitoring_config_file)
    models = model_config_file or {model_name: path or model_base_path}
    import_ops(ops)
    app = App(models, warm_up=enable_model_warmup, **given)
    app.run(host, [port, rest_api_port] if rest_api_port else [port])


serve.params += [click.Option([f"--{name}"], hidden=True) for name in _IGNORED]
