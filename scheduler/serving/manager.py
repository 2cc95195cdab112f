"""Loading and retiring a model's versions, as they come and go in its folder."""

import math
import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path

import trio
from attrs import frozen

from devices.errors import Code, Error
from scheduler.formats.diagnostics import SAVED_MODEL_NAMES, saved_model_in
from scheduler.formats.files import accessing, quoted
from scheduler.serving.loading import open_version
from scheduler.serving.settings import BATCHING_FILE_NAME, ModelConfig, log
from scheduler.serving.version import AppContext, Version, redacted
from scheduler.text import printable

MAX_RETRY_SECONDS = 60
MAX_POLL_SECONDS_AT_START = 1
MAX_ENDED_VERSIONS = 100  # The status lists at most so many versions that have ended.


@frozen
class Status:
    state: str  # A state of ModelVersionStatus, such as "AVAILABLE".
    error: Error | None = None


class Versions:
    """A model as requests see it: its available versions, every version's status, and labels."""

    def __init__(self) -> None:
        self.available: dict[int, Version] = {}
        self.statuses: dict[int, Status] = {}
        self.labels: Mapping[str, int] = {}

    def add(self, version: Version) -> None:
        self.available[version.number] = version
        self.statuses[version.number] = Status("AVAILABLE")


@frozen
class _Folder:
    path: Path
    contents: Hashable  # This differs once a file in it has come, gone or changed.


@frozen
class _Loaded:
    folder: _Folder
    retired: trio.Event


@frozen
class _Failure:
    folder: _Folder
    error: Error
    retries: int  # Of these same files.
    pause: float
    retry_at: float


class VersionManager:
    """Loads the versions that a model's config asks for, and only then retires the rest.

    A version that fails to load doesn't count among the latest, so the one before it stays.
    """

    def __init__(self, name: str, config: ModelConfig, context: AppContext) -> None:
        self.versions = Versions()
        self._name, self._config, self._context = name, config, context
        self._loaded: dict[int, _Loaded] = {}
        self._failures: dict[int, _Failure] = {}
        self._seen: dict[int, _Folder] = {}  # The folders as they were at the last poll.
        self._last_warning = ""
        self.has_served = trio.Event()
        self._pause, self._watching = trio.CancelScope(), trio.CancelScope()

    async def start(self, *, is_required: bool) -> None:
        """Load what is there now. Raise if there is nothing to serve and nothing to wait for.

        If a model that `is_required` turns out later to have only broken versions, the app fails.
        """
        config, settings = self._config, self._context.settings
        await self._update(waits_to_settle=False)
        if not self._loaded:
            if settings.poll_interval == math.inf or _is_one_model(config.base_path):
                errors = (failure.error for failure in self._failures.values())
                raise next(errors, _no_versions(config))
            if not self._failures:  # A failure is in the log already.
                self._warn_once(_no_versions(config))
        self._context.nursery.start_soon(self._watch, is_required)

    def reconfigure(self, config: ModelConfig) -> None:
        if config != self._config:
            self._config = config
            self._pause.cancel()

    def stop(self) -> None:
        self._watching.cancel()

    async def _wait_for_a_version(self) -> None:
        """Watch until a version loads. Raise once all have failed, and no file is changing."""
        settings = self._context.settings
        while not self._loaded:
            before = self._seen
            await trio.sleep(min(settings.poll_interval, MAX_POLL_SECONDS_AT_START))
            await self._update_or_warn(waits_to_settle=True)
            retries = settings.max_num_load_retries or 0
            spent = {n: f.folder for n, f in self._failures.items() if f.retries >= retries}
            if spent and spent == before == self._seen:
                error = self._failures[max(spent)].error
                raise Error(error.code, f"No version of {self._name!r} loads. {error}")

    async def _watch(self, is_required: bool) -> None:
        if is_required:
            await self._wait_for_a_version()
        with self._watching:
            while True:
                with self._pause:
                    await trio.sleep(self._context.settings.poll_interval)
                is_reconfigured, self._pause = self._pause.cancel_called, trio.CancelScope()
                await self._update_or_warn(waits_to_settle=not is_reconfigured)
        for number in list(self._loaded):
            self._retire(number)

    async def _update_or_warn(self, *, waits_to_settle: bool) -> None:
        try:
            await self._update(waits_to_settle=waits_to_settle)
        except Error as error:
            self._warn_once(error)

    def _warn_once(self, error: Error) -> None:
        if error.message != self._last_warning:
            self._last_warning = error.message
            log.warning("%r: %s Still watching.", self._name, error.message)

    async def _update(self, *, waits_to_settle: bool) -> None:
        config = self._config
        paths = await trio.to_thread.run_sync(_list_versions, config, abandon_on_cancel=True)
        seen, self._seen = self._seen, {}
        kept: list[int] = []
        for number in sorted(paths, reverse=True):
            folder = await trio.to_thread.run_sync(_snapshot, paths[number], abandon_on_cancel=True)
            self._seen[number] = folder
            if self._is_due(number, folder):
                if not waits_to_settle or seen.get(number) == folder:
                    await self._attempt(number, folder)
                elif number not in self._failures and number not in self._loaded:
                    self._set_status(number, Status("START"))
                    # It may be a copy in progress. Until that is known, nothing older is loaded
                    # in its place, and nothing is retired.
                    self._seen = seen | self._seen
                    return
            if number in self._loaded:
                kept.append(number)
                if len(kept) >= config.latest and not config.versions:
                    break
        self.versions.labels = config.labels
        self._failures = {n: failure for n, failure in self._failures.items() if n in paths}
        for number, status in list(self.versions.statuses.items()):
            if status.state == "START" and number not in self._seen:
                self._set_status(number, Status("END"))
        if kept:
            for number in self._loaded.keys() - kept:
                self._retire(number)
        elif self._loaded:
            self._warn_once(_no_versions(config))

    def _is_due(self, number: int, folder: _Folder) -> bool:
        if number in self._loaded and self._loaded[number].folder == folder:
            return False
        failure = self._failures.get(number)
        return not failure or failure.folder != folder or trio.current_time() >= failure.retry_at

    async def _attempt(self, number: int, folder: _Folder) -> None:
        self._set_status(number, Status("LOADING"))
        try:
            await self._context.nursery.start(self._load_and_hold, number, folder)
        except Exception as raised:
            error = _as_error(raised)
        else:
            self._failures.pop(number, None)
            self._context.metrics.loads.labels(self._name, "OK").inc()
            self.has_served.set()
            log.info("Version %d of %r is available.", number, self._name)
            return
        last = self._failures.get(number)
        if last is None or last.error.message != error.message:
            log.warning(
                "Version %d of %r did not load: %s", number, self._name, printable(str(error))
            )
        self._failures[number] = self._next_failure(folder, error, last)
        self._set_status(number, Status("END", redacted(error)))
        self._context.metrics.loads.labels(self._name, error.code.name).inc()

    def _next_failure(self, folder: _Folder, error: Error, last: _Failure | None) -> _Failure:
        settings = self._context.settings
        retries, pause = 0, settings.poll_interval
        if last and last.folder == folder:
            retries, pause = last.retries + 1, 2 * last.pause
        pause = min(pause, MAX_RETRY_SECONDS)
        if retries == settings.max_num_load_retries:
            pause = math.inf
        elif settings.load_retry_interval is not None:
            pause = settings.load_retry_interval
        return _Failure(folder, error, retries, pause, trio.current_time() + pause)

    async def _load_and_hold(
        self, number: int, folder: _Folder, task_status: trio.TaskStatus[None]
    ) -> None:
        """Load a version, hold it until it is retired and its requests have ended, and free it."""
        retired, required = trio.Event(), self._working_signatures()
        async with open_version(
            self._name, number, folder.path, self._context, required
        ) as version:
            if await trio.to_thread.run_sync(_snapshot, folder.path) != folder:
                raise Error(Code.ABORTED, "Its files changed while it was being loaded.")
            if number in self._loaded:
                self._retire(number)
            self._loaded[number] = _Loaded(folder, retired)
            self.versions.add(version)
            task_status.started()
            await retired.wait()
            await version.admission.drained()
        del version
        self._set_status(number, Status("END"))
        log.info("Version %d of %r is unloaded.", number, self._name)

    def _working_signatures(self) -> set[str]:
        """The latest version's working signatures, which a new one may drop but not break."""
        if not (available := self.versions.available):
            return set()
        latest = available[max(available)]
        return latest.servables.keys() - latest.compile_errors.keys()

    def _retire(self, number: int) -> None:
        del self.versions.available[number]
        self._loaded.pop(number).retired.set()
        self._set_status(number, Status("UNLOADING"))

    def _set_status(self, number: int, status: Status) -> None:
        """Record a version's status, unless another copy of that version is serving."""
        statuses = self.versions.statuses
        if number not in self._loaded:
            statuses[number] = status
        ended = sorted(n for n in statuses if statuses[n].state == "END")
        for old in ended[:-MAX_ENDED_VERSIONS]:
            del statuses[old]


def _as_error(raised: Exception) -> Error:
    if isinstance(raised, Error):
        return raised.at()  # A copy, whose traceback doesn't hold the model.
    log.error("Loading a model raised an exception.", exc_info=raised)
    return Error(Code.INTERNAL, f"Loading it raised {type(raised).__name__}.")


def _no_versions(config: ModelConfig) -> Error:
    return Error(
        Code.NOT_FOUND,
        f"There is no version to serve in {quoted(config.base_path)}. "
        "Each is a SavedModel in a folder with a number for its name.",
    )


def _is_one_model(base: Path) -> bool:
    """Whether a path is a SavedModel or an archive, and not a folder of versions."""
    return base.is_file() or saved_model_in(base) is not None


def _list_versions(config: ModelConfig) -> dict[int, Path]:
    base = config.base_path
    with accessing(base):
        if _is_one_model(base):
            paths = {1: base}
        else:
            numbered = (p for p in base.iterdir() if p.name.isascii() and p.name.isdigit())
            paths = {int(path.name): path for path in sorted(numbered) if path.is_dir()}
    wanted = config.versions or paths
    return {number: path for number, path in paths.items() if number < 1 << 63 and number in wanted}


def _snapshot(path: Path) -> _Folder:
    """Note the size and time of the model's own files, so that a log beside them is no change."""
    paths = [path / name for name in (*SAVED_MODEL_NAMES, BATCHING_FILE_NAME)]
    for folder in ("variables", "assets", "assets.extra"):
        paths += (Path(at, name) for at, _, names in os.walk(path / folder) for name in names)
    files = set()
    with suppress(OSError):
        paths += [path] if path.is_file() else []  # An archive.
    for file in paths:
        with suppress(OSError):
            status = file.stat()
            files.add((file, status.st_size, status.st_mtime_ns))
    return _Folder(path, frozenset(files))
