"""What passes between the workers and the host of their engine.

A connection carries one request. While it is open, the host stays.

    worker                                   host
    EngineSpec                         ──►
                                       ◄──   Log..., then READY or an error
    the end of its stream, to leave    ──►
                                       ◄──   the end of its own, once the engine has stopped
                                             if this worker was the last
    {index: inputs as JSON}            ──►
                                       ◄──   Log or RowOutcome..., until an error of the engine

Messages are pickles, so each side first checks that the other is the same user.
"""

import asyncio
import os
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ..config import Settings
from ..errors import CogLLMError
from ..request.results import Completion

READY = "ready"
_LENGTH = struct.Struct("!Q")
_CREDENTIALS = struct.Struct("iII")  # process, user, group

Outcome = Completion | CogLLMError


@dataclass(frozen=True, slots=True, repr=False)
class EngineSpec:
    """All that the host needs to start the engine."""

    settings: Settings
    template: str | None
    template_name: str


class RowOutcome(NamedTuple):
    number: int
    outcome: Outcome


class Log(NamedTuple):
    level: int
    text: str


def pack(message: object) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def read(stream: IO[bytes]) -> Any:
    """Read one message, blocking. Raises EOFError if the stream ends first."""

    def exactly(size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    (size,) = _LENGTH.unpack(exactly(_LENGTH.size))
    return pickle.loads(exactly(size))


async def receive(reader: asyncio.StreamReader) -> Any:
    (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(size))


def is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
