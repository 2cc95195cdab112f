"""A resource stays in its own process. Others get a handle, which they can only pass on."""

import secrets
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from attrs import frozen

from devices.dtypes import Resource
from devices.errors import Code, Error
from scheduler.cluster.serialization import OnArrival

if TYPE_CHECKING:
    from scheduler.cluster.peer import Peer


@frozen
class RemoteHandle(Resource):
    process: int
    token: str  # Random, so that it means nothing to a worker's replacement.


class Exports:
    """The resources whose handles have left this process. It keeps none of them alive."""

    def __init__(self, process: int) -> None:
        self._process = process
        self._lock = threading.Lock()
        self._tokens: WeakKeyDictionary[Resource, str] = WeakKeyDictionary()
        self._resources: WeakValueDictionary[str, Resource] = WeakValueDictionary()

    def handle_for(self, resource: Resource) -> OnArrival:
        if isinstance(resource, RemoteHandle):
            return OnArrival(_find, resource.process, resource.token)
        with self._lock:
            if resource not in self._tokens:
                token = self._tokens[resource] = secrets.token_hex(8)
                self._resources[token] = resource
            return OnArrival(_find, self._process, self._tokens[resource])

    def find(self, process: int, token: str) -> Resource:
        if process != self._process:
            return RemoteHandle(process, token)
        if (resource := self._resources.get(token)) is None:
            raise Error(
                Code.NOT_FOUND,
                "The resource of this handle is gone: its model was unloaded, its worker was "
                "lost, or the call that made it has ended.",
            )
        return resource


def _find(peer: "Peer", process: int, token: str) -> Resource:
    return peer.exports.find(process, token)


def remote_handles(values: Sequence[Any]) -> list[RemoteHandle]:
    return [value for value in values if type(value) is RemoteHandle]
