"""The EBNF for a schema or a regex, in the syntax that XGrammar and llama.cpp share.

XGrammar can write one itself, but OpenVINO gives no way to bound its white space, and a count in
it makes every step try the whole vocabulary. Here each state of a string is a rule that leads only
to the next, which XGrammar judges once, when it compiles the grammar. What would take too long
even then is loosened, since the finished reply is validated.
https://github.com/mlc-ai/xgrammar/blob/main/cpp/grammar_compiler.cc

`json_rules.py` writes the structure of a schema. Strings and numbers become the regular languages
of `terms.py`, by way of `regexes.py`, `formats.py` and `numbers.py`, and `rules.py` writes those.
"""

import json

from ...errors import CogLLMError, EngineUnavailable, InvalidSchema
from ..schema_versions import to_latest_draft
from ..schemas import Grammar
from ..simplifying import simplify
from .json_rules import schema_ebnf
from .rules import regex_ebnf


def ebnf_of(grammar: Grammar) -> str:
    """Write a grammar as EBNF.

    A schema is simplified again, since any client of the CPU engine's Triton may have sent it. The
    writer would pass over the keywords of one that was not, and so loosen it in silence.
    """
    try:
        if grammar.kind == "regex":
            return regex_ebnf(grammar.text)
        return schema_ebnf(simplify(to_latest_draft(json.loads(grammar.text))))
    except CogLLMError:
        raise
    except MemoryError:
        raise EngineUnavailable("Memory ran out for the grammar. Send the request again.") from None
    except Exception as error:  # noqa: BLE001 - no schema may end the worker
        raise InvalidSchema(f"The engine cannot read this {grammar.kind}: {error!r:.200}") from None
