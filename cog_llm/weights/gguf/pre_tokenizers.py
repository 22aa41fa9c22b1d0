"""How text is split before BPE, by the name that a GGUF file gives in place of its patterns.

https://github.com/ggml-org/llama.cpp/blob/master/src/llama-vocab.cpp
"""

from dataclasses import dataclass

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITALS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_CAPITALS}*{_SMALL}+{ending}|{_LEAD}{_CAPITALS}+{_SMALL}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """The patterns that split a text in turn, and the options that go with them."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a piece that is a token is not merged up from its bytes
    adds_bos: bool = False  # unless the file says
    nfc: bool = False  # its text is normalised to NFC first


_LLAMA_3 = _by_words(_DIGITS)
_QWEN_2 = _by_words(_DIGIT)
_GPT_4O = _by_case(_DIGITS, f"{_ENDINGS}?")
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_FAMILIES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_LLAMA_3,), ignore_merges=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer((_LLAMA_3,), ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA_3,)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN_2,), nfc=True),
    "stablelm2 hunyuan solar-open megrez grok-2 kormo": PreTokenizer((_QWEN_2,)),
    "qwen35": PreTokenizer((_by_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-2 phi-2 mpt olmo jais exaone4 mellum gigachat trillion granite-docling": PreTokenizer(
        (_GPT_2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT_2)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2": PreTokenizer((_GPT_4O,)),
    "deepseek-v3 hunyuan-dense": PreTokenizer((_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names.split()}
