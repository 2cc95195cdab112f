"""From a folder, or from the user's functions, to a version that is compiled and warm."""

import os
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio
from attrs import evolve

from devices.device_set import device_named
from devices.dtypes import STRING
from devices.errors import Code, Error, invalid
from devices.kernels.context import confined
from devices.shapes import checked_shape
from scheduler.api.opening import open_runtime
from scheduler.api.runtime import Runtime, process_of
from scheduler.batching.settings import Batching
from scheduler.formats.files import quoted
from scheduler.formats.reading import read_meta_graph
from scheduler.formats.saved_models import VARIABLE_OPS
from scheduler.formats.serving import messages
from scheduler.formats.serving.requests import parse_request
from scheduler.formats.serving.warmup import WarmUpRequests, read_warmup
from scheduler.formats.writing import encode_signature
from scheduler.functions.model import Model, load
from scheduler.functions.values import Spec
from scheduler.graph.definitions import SignatureDef, TensorInfo
from scheduler.graph.nodes import Output
from scheduler.runtime.balancer import Balancer
from scheduler.serving.admission import SPARE_PLACES, AdmissionControl
from scheduler.serving.budget import RequestBudget, ServerBudget
from scheduler.serving.methods import METHODS
from scheduler.serving.servable import DEFAULT_SIGNATURE, Endpoint, Servable, servables_of
from scheduler.serving.settings import BATCHING_FILE_NAME, Settings, log, read_batching
from scheduler.serving.sizes import convert
from scheduler.serving.version import AppContext, Version
from scheduler.text import printable

# Unless the settings limit them, these many requests count as running, and not as queued.
RUNNING_PER_DEVICE = 4
RUNNING_FUNCTIONS = 256  # Functions may spend their time in async ops, holding no device.
QUEUED_REQUESTS = 256
# A synthetic input may keep a model busy for ever, so a try is short. One that ran out of time
# while native code was being compiled is made again.
SYNTHETIC_CALL_SECONDS, SYNTHETIC_TRIES = 2, 30


@asynccontextmanager
async def open_threaded_runtime(context: AppContext) -> AsyncIterator[Runtime]:
    """Open a runtime whose kernels run on threads, and so leave the event loop free."""
    settings = context.settings
    devices = [device_named(name, threaded=True) for name in settings.devices]
    max_runs = settings.max_running_requests or sys.maxsize  # Admission control has the bound.
    async with open_runtime(devices, cluster=settings.cluster, max_runs=max_runs) as runtime:
        process = process_of(runtime)
        process.balancer = Balancer(process.devices, process.runs)
        process.runs.memory = context.memory
        yield runtime


@asynccontextmanager
async def open_version(
    name: str, number: int, folder: Path, context: AppContext, required: Collection[str]
) -> AsyncIterator[Version]:
    """Load a version into a runtime of its own, so that restoring it holds up no other version."""
    async with open_threaded_runtime(context) as runtime:
        reading = process_of(runtime).background.start(partial(_read, folder, context.settings))
        await reading.wait()
        servables, metadata, warmup, batching = reading.result()
        context = evolve(context, settings=evolve(context.settings, batching=batching))
        admission = _admission(context, RUNNING_PER_DEVICE * len(runtime.devices))
        version = Version(name, number, servables, metadata, runtime, context, admission)
        await _prepare(version, {DEFAULT_SIGNATURE, *required}, warmup)
        del reading, warmup
        yield version


async def _prepare(version: Version, required: Collection[str], warmup: WarmUpRequests) -> None:
    """Compile and warm a version. Fail if a required signature does not compile, or none does."""
    await version.compile()
    for signature, error in version.compile_errors.items():
        if signature in required or len(version.compile_errors) == len(version.servables):
            raise error
        log.warning("%s cannot run its signature %r: %s", version, signature, printable(str(error)))
    if version.settings.warm_up:
        await (_replay(version, warmup) if warmup else _warm_up_with_zeros(version))


def _admission(context: AppContext, by_default: int) -> AdmissionControl:
    settings, batching = context.settings, context.settings.batching
    running, queued = settings.max_running_requests or by_default, settings.max_queued_requests
    if queued is None and batching and batching.max_enqueued_batches:
        # The batcher has the exact bound. This leaves it room, even if each request is one row.
        at_once = batching.num_batch_threads or len(settings.devices)
        queued = (batching.max_enqueued_batches + at_once) * batching.max_batch_size
    spare = 0 if settings.max_running_requests else SPARE_PLACES  # They would get no slot.
    capacity = running + (QUEUED_REQUESTS if queued is None else queued)
    return AdmissionControl(capacity, context.load, spare)


def _read(
    path: Path, settings: Settings
) -> tuple[dict[str, Servable], Any, WarmUpRequests, Batching | None]:
    """Read a SavedModel's signatures, their SignatureDefMap, its warm-up and its batching."""
    model = load(path, tags=settings.tags)
    folder = model.definition.folder or path  # An archive's is where it was unpacked.
    meta_graph = read_meta_graph(folder, settings.tags)
    if not (servables := servables_of(model)):
        raise invalid(f"The model in {quoted(path)} has no signatures or functions to serve.")
    # `load` allows a missing checkpoint, but here it means that the folder is still being copied.
    is_saved = meta_graph.saver_def.restore_op_name or (folder / "tfhub_module.pb").exists()
    if is_saved and _lacks_checkpoint(model):
        raise Error(Code.NOT_FOUND, f"{quoted(path / 'variables')} has no checkpoint in it.")
    metadata = messages.SignatureDefMap(signature_def=meta_graph.signature_def)
    return (
        servables,
        metadata if model.signatures else _metadata(servables),
        read_warmup(folder) if settings.warm_up else (),
        _batching_of(folder, settings),
    )


def _batching_of(folder: Path, settings: Settings) -> Batching | None:
    if not (settings.batching and settings.per_model_batching):
        return settings.batching
    path = folder / BATCHING_FILE_NAME
    return read_batching(confined(path, folder)) if os.path.lexists(path) else None


def _lacks_checkpoint(model: Model) -> bool:
    definition = model.definition
    has_variables = any(node.op in VARIABLE_OPS for node in definition.nodes)
    return has_variables and all(step.name != "restore" for step in definition.setup)


async def version_of_functions(
    name: str, endpoints: Mapping[str, Endpoint], runtime: Runtime, context: AppContext
) -> Version:
    servables = {signature: endpoint.servable() for signature, endpoint in endpoints.items()}
    admission = _admission(context, RUNNING_FUNCTIONS)
    version = Version(name, 1, servables, _metadata(servables), runtime, context, admission)
    await _prepare(version, servables, ())
    return version


def _metadata(servables: Mapping[str, Servable]) -> Any:
    signatures = {
        signature: encode_signature(SignatureDef(_infos(servable.inputs), _infos(servable.outputs)))
        for signature, servable in servables.items()
    }
    return messages.SignatureDefMap(signature_def=signatures)


def _infos(specs: Mapping[str, Spec]) -> dict[str, TensorInfo]:
    return {k: TensorInfo(Output(k), spec.dtype, spec.partial_shape) for k, spec in specs.items()}


async def _replay(version: Version, warmup: WarmUpRequests) -> None:
    for number, name, data in warmup:
        method = METHODS[name]
        try:
            for _ in range(version.settings.warm_up_iterations):
                budget = RequestBudget(ServerBudget(version.settings.max_message_bytes))
                request = await convert(
                    len(data), parse_request, method.request_class, data, budget
                )
                await method.answer(version, request, budget)
        except Error as error:
            raise Error(error.code, f"Warm-up request {number} failed: {error}") from None


async def _warm_up_with_zeros(version: Version) -> None:
    background = process_of(version.runtime).background
    for _ in range(SYNTHETIC_TRIES):
        jobs_ended = background.jobs_ended
        with trio.move_on_after(SYNTHETIC_CALL_SECONDS):
            await _call_with_zeros(version)
            return
        if background.is_idle and background.jobs_ended == jobs_ended:
            return


async def _call_with_zeros(version: Version) -> None:
    for signature, servable in version.servables.items():
        if not servable.has_effects and all(s.shape is not None for s in servable.inputs.values()):
            with suppress(Error):  # The model may well refuse zeros.
                inputs = {key: _zeros(spec) for key, spec in servable.inputs.items()}
                await version.run(signature, inputs, tuple(servable.outputs))


def _zeros(spec: Spec) -> Any:
    shape = checked_shape([1 if size is None else size for size in spec.shape or ()], spec.dtype)
    return np.full(shape, b"", STRING) if spec.dtype == STRING else np.zeros(shape, spec.dtype)
