"""Runs in LMDeploy's environment. Parses our flags, and prints its complaint about each body."""

import json
import sys
from types import SimpleNamespace

from lmdeploy.cli.cli import CLI
from lmdeploy.cli.serve import SubCliServe
from lmdeploy.serve.openai.chat_completions.validation import check_request
from lmdeploy.serve.openai.protocol import ChatCompletionRequest


def complaint(body, flags):
    if ignored := body.keys() - ChatCompletionRequest.model_fields.keys():
        return f"It would ignore {ignored}."
    try:
        request = ChatCompletionRequest.model_validate(body)
    except ValueError as error:
        return str(error)
    sessions = SimpleNamespace(has=lambda session_id: False)
    context = SimpleNamespace(
        engine_config=flags, session_manager=sessions, response_parser_cls=None
    )
    return check_request(request, context, body)


sent = json.load(sys.stdin)
CLI.add_parsers()
SubCliServe.add_parsers()
flags = CLI.parser.parse_args(sent["words"])
print(json.dumps([complaint(body, flags) for body in sent["bodies"]]))
