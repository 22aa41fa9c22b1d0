"""Talk to the model, or to a running server."""

import argparse

from ...config import Settings, values
from ...config.settings import SETTINGS
from ...errors import InvalidArgument, brief
from ..input_flags import add_input_flag
from ..setting_flags import flag_of

_FOR_A_CLIENT = ("model", "api_key", "system_prompt", "log_level")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", nargs="?", metavar="URL", help="a running server; without one, the model is started"
    )
    add_input_flag(parser, "an input of every reply, such as temperature=0")
    parser.add_argument("--no-history", action="store_true", help="do not save what is typed")


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from .backends import connect, start
    from .conversation import Conversation
    from .keyboard import open_keyboard
    from .screen import escape_logs
    from .session import ChatSession

    url = None if arguments.url is None else _server_url(arguments)
    conversation = Conversation()
    conversation.system_prompt = arguments.system_prompt
    conversation.set_inputs(arguments.input)
    keyboard = open_keyboard(saves_history=not arguments.no_history)
    opening = connect(url, arguments.model, settings.api_key, keyboard) if url else start(settings)
    with escape_logs():
        async with opening as backend:
            await ChatSession(backend, conversation, keyboard).run()
    return 0


def _server_url(arguments: argparse.Namespace) -> str:
    """Check the URL, and refuse the flags that only a model of our own could follow."""
    # A Hub id or a question would pass for a host's name.
    is_address = ":" in arguments.url and " " not in arguments.url
    try:
        url = values.url(arguments.url if is_address else "")
    except ValueError:
        raise InvalidArgument(
            f"{brief(arguments.url)} is not a URL such as http://127.0.0.1:8000. To start a "
            "model, give --model; for one reply, use `cog-llm predict`."
        ) from None
    for name in SETTINGS:
        if name not in _FOR_A_CLIENT and getattr(arguments, name) is not None:
            raise InvalidArgument(
                f"{flag_of(name)} cannot change a running server. Leave it out; inputs go as "
                "-i name=value."
            )
    return url
