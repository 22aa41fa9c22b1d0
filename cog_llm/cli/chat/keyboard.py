"""Where messages come from: a terminal with history and line editing, or the lines of a pipe."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import patch_stdout

from ...config.files import decode_text
from ...system.log import logger
from .screen import note


class Keyboard:
    """The source of messages. This base class gives the lines of a pipe."""

    is_interactive = False

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = iter(lines)

    async def message(self) -> str | None:
        """Return the next message, or None at the end."""
        return next(self._lines, None)

    async def secret(self, label: str) -> str | None:
        """Ask for a secret without showing it. Return None if nobody gives one."""
        return None


class _CtrlC(Exception):
    """Raised in place of KeyboardInterrupt, which would stop the event loop."""


class _LineEditor(Keyboard):
    """Reads messages from a terminal."""

    is_interactive = True

    def __init__(self, history: History) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._output = create_output(always_prefer_tty=True)
        self._editor: PromptSession[str] = PromptSession(
            [("bold", ">>> ")],
            prompt_continuation="... ",
            history=history,
            key_bindings=keys,
            output=self._output,
            interrupt_exception=_CtrlC,
        )

    async def message(self) -> str | None:
        while True:
            try:
                with patch_stdout():  # so that a log line goes above what is being typed
                    return await self._editor.prompt_async(handle_sigint=False)
            except EOFError:
                return None
            except _CtrlC:
                if not self._editor.default_buffer.text:
                    note("To leave, press Ctrl-D or type /quit.")

    async def secret(self, label: str) -> str | None:
        editor: PromptSession[str] = PromptSession(  # with a history of its own
            label, is_password=True, output=self._output, interrupt_exception=EOFError
        )
        try:
            return (await editor.prompt_async(handle_sigint=False)).strip()
        except EOFError:
            return None


class _SavedHistory(FileHistory):
    """A history file whose failures do not end the chat."""

    def store_string(self, string: str) -> None:
        try:
            super().store_string(string)
        except (OSError, UnicodeError) as error:
            logger.warning("This line is not saved in the history: %s", error)


def open_keyboard(*, saves_history: bool) -> Keyboard:
    if not sys.stdin.isatty():
        text = decode_text(sys.stdin.buffer.read(), "Standard input")
        return Keyboard([line.removesuffix("\r") for line in text.split("\n")])
    return _LineEditor(_saved_history() if saves_history else InMemoryHistory())


def _saved_history() -> History:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    path = Path(state) / "cog-llm" / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        logger.warning("The history is not saved: %s", error)
        return InMemoryHistory()
    return _SavedHistory(path)
