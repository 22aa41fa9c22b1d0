"""The loop of messages, commands and replies."""

import asyncio
import json
import re
import signal
from contextlib import aclosing

from ...errors import CogLLMError, InvalidArgument, brief, suggest
from .backends import ChatBackend
from .conversation import INPUTS, ChatTurn, Conversation
from .keyboard import Keyboard
from .reply import ReplyPrinter
from .screen import RED, note

_COMMAND = re.compile(r"(/[a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)  # and not a path
_BARE_COMMANDS = ("/retry", "/new", "/help", "/?", "/quit", "/exit")
_HELP = """\
/retry             Answer the last message again
/new               Start a new chat
/system TEXT       Set the system prompt. Without TEXT, go back to the default
/set NAME=VALUE    Set an input, such as temperature=0. Alone, show what is set
/unset NAME        Go back to its default
/quit              Leave, as Ctrl-D does

Ctrl-C stops a reply. Alt-Enter adds a line. Up and Ctrl-R recall earlier messages.
To send a message that looks like a command, start it with a space."""


class ChatSession:
    """One chat, from its first message until the user leaves."""

    def __init__(
        self, backend: ChatBackend, conversation: Conversation, keyboard: Keyboard
    ) -> None:
        self._backend = backend
        self._chat = conversation
        self._keyboard = keyboard
        self._replying: asyncio.Task[None] | None = None
        self._is_over = False

    async def run(self) -> None:
        """Answer each line. Ctrl-C and errors end the chat in a pipe, and not at a terminal."""
        if self._keyboard.is_interactive:
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._stop_reply)
            note(f"Talking to {self._backend.name}. /help lists the commands, and Ctrl-D leaves.")
        while not self._is_over and (line := await self._keyboard.message()) is not None:
            try:
                command = _COMMAND.fullmatch(line)
                if command:
                    await self._run_command(command[1].lower(), (command[2] or "").strip())
                elif line.strip():
                    await self._ask(line)
            except CogLLMError as error:
                if not self._keyboard.is_interactive:
                    raise
                note(str(error), RED)

    def _stop_reply(self) -> None:
        if self._replying and not self._replying.cancelling():  # again would cut its cleanup short
            self._replying.cancel()

    async def _ask(self, prompt: str) -> None:
        request = self._chat.request(prompt)
        turn = ChatTurn(prompt)
        self._chat.turns.append(turn)
        reply = ReplyPrinter(turn)
        outcome = ""

        async def read() -> None:
            async with aclosing(self._backend.stream(request)) as chunks:
                async for chunk in chunks:
                    reply.add(chunk)

        self._replying = asyncio.create_task(read())
        try:
            await self._replying
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():  # SIGTERM
                raise
            outcome = "stopped"
        except CogLLMError:
            outcome = "failed"
            raise
        finally:
            reply.finish(outcome)
        if self._keyboard.is_interactive:
            note("")

    async def _run_command(self, command: str, rest: str) -> None:
        chat = self._chat
        if rest and command in _BARE_COMMANDS:
            raise InvalidArgument(f"{command} takes nothing after it. See /help.")
        match command:
            case "/retry" if chat.turns:
                await self._ask(chat.turns.pop().prompt)
            case "/retry":
                raise InvalidArgument("There is no message to answer again.")
            case "/new":
                chat.turns.clear()
                note("This is a new chat.")
            case "/system":
                chat.system_prompt = rest or None
                self._show_inputs()
            case "/set":
                pair = re.sub(r"^([\w-]+)(\s*=\s*|\s+)", r"\1=", rest)
                if rest and "=" not in pair:
                    raise InvalidArgument("/set takes NAME=VALUE, such as temperature=0.")
                chat.set_inputs([pair] if rest else [])
                self._show_inputs()
            case "/unset":
                name = rest.replace("-", "_")
                if name not in INPUTS:
                    raise InvalidArgument(f"Unknown input {brief(rest)}. {suggest(name, INPUTS)}")
                chat.inputs.pop(name, None)
                if name == "system_prompt":
                    chat.system_prompt = None
                self._show_inputs()
            case "/help" | "/?":
                note(_HELP, style="")
            case "/quit" | "/exit":
                self._is_over = True
            case _:
                raise InvalidArgument(
                    f"Unknown command {brief(command)}. See /help, or start the line with a space "
                    "to send it."
                )

    def _show_inputs(self) -> None:
        given = self._chat.inputs | {"system_prompt": self._chat.system_prompt}
        pairs = [
            f"{name}={json.dumps(value, ensure_ascii=False)}"
            for name, value in given.items()
            if value is not None
        ]
        note(", ".join(pairs) or "Every input has its default.")
