"""A worker's hold on the machine's engine: finding its host, or starting one."""

import contextlib
import errno
import hashlib
import json
import os
import select
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import IO, Any

from .. import __version__
from ..config import Settings
from ..errors import CogLLMError, EngineCrashed, EngineStartFailed
from ..system.log import logger
from ..system.process.child import describe_exit, python_command
from . import protocol

_HOST_DEATHS = 3
_JOIN_ATTEMPTS = 10
_STOP_SECONDS = 20


class _Connection:
    """A blocking connection to the host."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # Beam's workers set a default
        self._stream = self._socket.makefile("rb")
        self._owner = os.getpid()
        try:
            self._socket.connect(address)
            if not protocol.is_same_user(self._socket):
                raise EngineStartFailed(
                    f"Another user's program holds the socket @{address[1:]}. End it."
                )
        except BaseException:
            self.close()
            raise

    def send(self, request: object) -> None:
        self._socket.sendall(protocol.pack(request), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        while isinstance(message := protocol.read(self._stream), protocol.Log):
            logger.log(message.level, "%s", message.text)
        if isinstance(message, CogLLMError):
            raise message
        return message

    def has_ended(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def leave(self) -> None:
        """Close, and if no other worker is left, wait until the engine has stopped."""
        if os.getpid() == self._owner:  # a fork's exit must not end its parent's hold
            with contextlib.suppress(OSError, ValueError):
                self._socket.settimeout(_STOP_SECONDS)
                self._socket.shutdown(socket.SHUT_WR)
                self._stream.read()
        self.close()

    def close(self) -> None:
        self._stream.close()
        self._socket.close()


class SharedEngine:
    """Keeps the engine running until it is closed or dropped, or its process ends.

    Beam may put a proxy in front of it, so its methods block and take only what pickles.
    """

    def __init__(self, spec: protocol.EngineSpec, environ: Mapping[str, str]) -> None:
        self._spec = spec
        self._environ = dict(environ)
        self._address = _address(spec, environ)
        self._lock = threading.Lock()
        self._hold: _Connection | None = None
        self._leave: Any = None
        self._join()

    def settings(self) -> Settings:
        return self._spec.settings

    def generate(self, rows: Sequence[str | CogLLMError]) -> list[protocol.Outcome]:
        """Run rows of inputs, as JSON, all at once. Errors among them keep their places."""
        waiting = {n: row for n, row in enumerate(rows) if isinstance(row, str)}
        outcomes: list[Any] = list(rows)
        deaths = 0
        while waiting:
            hold = self._join()
            try:
                with contextlib.closing(_Connection(self._address)) as connection:
                    connection.send(waiting)
                    while waiting:
                        number, outcome = connection.receive()
                        outcomes[number] = outcome
                        del waiting[number]
            except (ConnectionError, EOFError):
                deaths += 1
                if deaths == _HOST_DEATHS:
                    raise EngineCrashed(
                        f"The engine's host process died {deaths} times in one batch. Check that "
                        "the machine has the memory for the model."
                    ) from None
                logger.warning("The engine's host has ended. %d rows will run again.", len(waiting))
                self._release(hold)
        return outcomes

    def close(self) -> None:
        """Let go of the engine. A later batch takes hold of it again."""
        self._release(self._hold)

    def _release(self, hold: _Connection | None) -> None:
        with self._lock:
            if hold and hold is self._hold:
                self._leave()
                self._hold = None

    def _join(self) -> _Connection:
        """Return the connection that keeps the host alive, making a new one if it has ended."""
        hold = self._hold
        if hold and hold.has_ended():
            self._release(hold)
        with self._lock:
            if self._hold is None:
                self._hold = self._reach_host()
                self._leave = weakref.finalize(self, self._hold.leave)
            return self._hold

    def _reach_host(self) -> _Connection:
        for attempt in range(_JOIN_ATTEMPTS):
            # Another worker's host may be about to listen, or just ending.
            with contextlib.suppress(ConnectionError, EOFError):
                return self._start_host() or self._await_ready(_Connection(self._address))
            time.sleep(0.01 * 2**attempt)
        raise EngineStartFailed(
            f"No host answers at the socket @{self._address[1:]}. End the process that holds it."
        )

    def _start_host(self) -> _Connection | None:
        """Start the host, unless there is one. Only one worker can bind its address."""
        with tempfile.TemporaryFile() as output:
            with socket.socket(socket.AF_UNIX) as listener:
                try:
                    listener.bind(self._address)
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        return None
                    raise
                listener.listen()
                # First, so that the host sees a worker come and go even if we die now.
                connection = _Connection(self._address)
                host = subprocess.Popen(
                    python_command(f"{__package__}.host", str(listener.fileno())),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self._environ,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,  # a runner ends a worker by its process group
                )
            threading.Thread(target=host.wait, daemon=True).start()
            try:
                return self._await_ready(connection)
            except (ConnectionError, EOFError):
                raise EngineStartFailed(
                    f"The engine's host {describe_exit(host.wait())}. It said: {_tail(output)}"
                ) from None

    def _await_ready(self, connection: _Connection) -> _Connection:
        try:
            connection.send(self._spec)
            connection.receive()
        except BaseException:
            connection.leave()
            raise
        return connection


def _address(spec: protocol.EngineSpec, environ: Mapping[str, str]) -> str:
    """Return the socket of those who want this engine. Being abstract, it ends with its host."""
    variables = {
        name: value
        for name, value in environ.items()
        if name.endswith(("VISIBLE_DEVICES", "API_KEY")) or name == "HF_TOKEN"
    }
    identity = [__version__, asdict(spec.settings), spec.template, variables]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode())
    return f"\0cog-llm-beam-{os.geteuid()}-{digest.hexdigest()[:32]}"


def _tail(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read()[-2000:].decode(errors="replace").strip() or "(nothing)"
