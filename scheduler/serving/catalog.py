"""The models that an app serves, by name."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeAlias, cast

import trio

from devices.errors import Code, Error, invalid
from scheduler.api.opening import open_runtime
from scheduler.api.runtime import Runtime, process_of
from scheduler.formats.serving import messages
from scheduler.runtime.failures import sole_exception
from scheduler.serving.loading import open_threaded_runtime, version_of_functions
from scheduler.serving.manager import VersionManager, Versions
from scheduler.serving.metrics import Metrics
from scheduler.serving.servable import DEFAULT_SIGNATURE, Endpoint
from scheduler.serving.settings import ModelConfig, Settings, log, read_model_configs
from scheduler.serving.version import AppContext, Version

Source: TypeAlias = ModelConfig | Mapping[str, Endpoint]


def as_source(name: str, given: Any) -> Source:
    if isinstance(given, str | os.PathLike):
        return ModelConfig(given)
    if isinstance(given, Endpoint):
        return {DEFAULT_SIGNATURE: given}
    is_endpoints = isinstance(given, Mapping) and {*map(type, given.values())} == {Endpoint}
    if not (is_endpoints or isinstance(given, ModelConfig)):
        raise invalid(
            f"Cannot serve {given!r:.80} as {name!r}. Give a folder's path, a ModelConfig, or "
            "for a function, Endpoint(function, argument=Spec(...))."
        )
    return cast(Source, given)


class Catalog:
    """Finds the version that a request names, and keeps a manager for each model's folder."""

    def __init__(self, context: AppContext) -> None:
        self.context = context
        self._models: dict[str, Versions] = {}
        self._managers: dict[str, VersionManager] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._models

    def is_ready(self, name: str | None = None) -> bool:
        """Whether a model has a version to serve, or by default whether every model has."""
        models = (self._models[n].available for n in ([name] if name else self._models))
        return all(each and not any(v.loss for v in each.values()) for each in models)

    def in_flight(self) -> Iterator[tuple[str, int, int]]:
        for name, versions in self._models.items():
            for number, version in versions.available.items():
                yield name, number, version.admission.admitted

    def find(self, name: str, number: int | None, label: str | None) -> Version:
        number = self._labelled(name, number, label)
        available = self._models[name].available if name in self._models else {}
        if version := available.get(max(available, default=0) if number is None else number):
            return version
        asked = f"Latest({name:.200})" if number is None else f"Specific({name:.200}, {number})"
        raise Error(Code.NOT_FOUND, f"Servable not found for request: {asked}")

    def status(self, name: str, number: int | None, label: str | None) -> Any:
        """The GetModelStatusResponse for one version of a model, or for all of them."""
        number = self._labelled(name, number, label)
        statuses = self._models[name].statuses if name in self._models else {}
        response = messages.GetModelStatusResponse()
        for listed, status in sorted(statuses.items(), reverse=True):
            if number in (None, listed):
                version = self._models[name].available.get(listed)
                error = version.loss if version else status.error
                why = {"error_code": error.code.name, "error_message": str(error)} if error else {}
                response.model_version_status.add(version=listed, state=status.state, status=why)
        if not response.model_version_status:
            what = "any versions" if number is None else f"version {number}"
            raise Error(Code.NOT_FOUND, f"Could not find {what} of model {name:.200}")
        return response

    def _labelled(self, name: str, number: int | None, label: str | None) -> int | None:
        if not name:
            raise invalid("Missing model name in request.")
        if label is None:
            return number
        if name not in self._models or label not in self._models[name].labels:
            raise invalid(f"Unrecognized servable version label: {label:.200}")
        return self._models[name].labels[label]

    def add_functions(self, version: Version) -> None:
        self._models[version.name] = Versions()
        self._models[version.name].add(version)

    async def watch(self, name: str, config: ModelConfig, *, is_required: bool = False) -> None:
        if name in self._managers:
            self._managers[name].reconfigure(config)
            return
        manager = VersionManager(name, config, self.context)
        await manager.start(is_required=is_required)
        self._managers[name], self._models[name] = manager, manager.versions

    async def wait_for_versions(self) -> None:
        for name, manager in self._managers.items():
            if not manager.has_served.is_set():
                log.info("Nothing is served until %r has a version.", name)
            await manager.has_served.wait()

    async def follow(self, config_file: Path) -> None:
        """Read the config file again at intervals, and serve the models that it lists."""
        reported: list[str] = []
        while True:
            await trio.sleep(self.context.settings.config_poll_interval)
            try:
                configs = await trio.to_thread.run_sync(read_model_configs, config_file)
                problems = await self._apply(configs)
            except Error as error:
                problems = [str(error)]
            for problem in problems:
                if problem not in reported:
                    log.warning("This part of the configuration is not applied: %r", problem)
            reported = problems

    async def _apply(self, configs: Mapping[str, ModelConfig]) -> list[str]:
        """Serve these models, and return the problems that were met."""
        problems = []
        for name, config in configs.items():
            try:
                await self.watch(name, config)
            except Error as error:
                problems.append(str(error))
        # After a problem nothing is removed, since a model may have been meant to move.
        for name in () if problems else self._managers.keys() - configs.keys():
            del self._models[name]
            self._managers.pop(name).stop()
        return problems


@asynccontextmanager
async def open_catalog(
    sources: Mapping[str, Source], config_file: Path | None, settings: Settings
) -> AsyncIterator[Catalog]:
    """Wait until each model has a version, and watch their folders until the block ends."""
    # Bad devices fail now, and not with each version.
    async with open_runtime(settings.devices, max_tensor_bytes=settings.max_tensor_bytes) as first:
        memory = process_of(first).runs.memory
    try:
        async with trio.open_nursery() as nursery, AsyncExitStack() as stack:
            context = AppContext(settings, Metrics(), nursery, memory)
            catalog = Catalog(context)
            runtime: Runtime | None = None
            for name, source in sources.items():
                if isinstance(source, ModelConfig):
                    await catalog.watch(name, source, is_required=True)
                    continue
                # One runtime for all the functions, so that they share their Variables.
                runtime = runtime or await stack.enter_async_context(open_threaded_runtime(context))
                catalog.add_functions(await version_of_functions(name, source, runtime, context))
            await catalog.wait_for_versions()
            if config_file:
                nursery.start_soon(catalog.follow, config_file)
            yield catalog
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        failure = sole_exception(group)
    else:
        return
    raise failure
