"""A GGUF file's vocabulary and chat templates, as the files that transformers loads."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE

from ...errors import TokenizerNotFound
from ..model import MORE_TEMPLATES
from .splitting import SPLITTINGS

# of a token's types
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_ADDED = 4
_UNUSED = 5
_SPACE = "\u2581"
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_MARKER = re.compile(r"<[^\s<>]{1,60}>|\[/?[A-Z_]{2,60}\]")
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")

Fields = Mapping[str, Any]


def write_tokenizer(name: str, metadata: Fields, target: Path) -> None:
    own = {k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items()}
    tokens: list[str] = own.get("tokens", [])
    kinds = dict(zip(tokens, own.get("token_type", ()), strict=False))
    kinds |= _mistyped_markers(tokens, kinds, own)
    ids = {token: n for n, token in enumerate(tokens) if kinds.get(token) != _UNUSED}
    spelt = {
        f"{role}_token": tokens[own[f"{key}_token_id"]]
        for key, role in _ROLES.items()
        if own.get(f"{key}_token_id", -1) in range(len(tokens))
    }
    if tokens and own.get("model") in ("llama", "gemma4"):
        tokenizer = _with_spaces_spelt(own, ids, spelt.get("unk_token"))
        adds_bos = True
    elif tokens and own.get("model") == "gpt2" and own.get("pre") in SPLITTINGS:
        tokenizer = _byte_level(own, ids)
        adds_bos = SPLITTINGS[own["pre"]].adds_bos
    else:
        raise TokenizerNotFound(
            f"The tokenizer in {name} is of a kind that is not known ({own.get('model')}, "
            f"{own.get('pre')}). Set `tokenizer` to the Hub id or the folder of the original model."
        )
    added = [token for token, kind in kinds.items() if kind in (_UNKNOWN, _CONTROL, _ADDED)]
    # Phi's special tokens take the space after them, which only its name tells.
    strips = any(
        family in str(metadata.get("general.name")).lower() for family in ("phi-3", "phi3")
    )
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kinds[token] != _ADDED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token in added
        ]
    )
    if own.get("add_bos_token", adds_bos) and (bos := spelt.get("bos_token")):
        first = {"id": "first", "ids": [own["bos_token_id"]], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
    tokenizer.save(str(target / "tokenizer.json"))
    # An old file may name a plain token as its BOS, which transformers would make special.
    config = {role: token for role, token in spelt.items() if kinds.get(token, _CONTROL) != _NORMAL}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (target / "tokenizer_config.json").write_text(json.dumps(config))
    _write_templates(metadata, target)


def _mistyped_markers(tokens: list[str], kinds: Mapping[str, int], own: Fields) -> dict[str, int]:
    """Return the right type of each marker that the file's exporter took for ordinary text.

    No merge leads to such a token, so a prompt would get it in pieces that the model never saw.
    """
    templates = [text for key, text in own.items() if key.startswith(_TEMPLATE)]
    written = {marker for text in templates for marker in _MARKER.findall(str(text))}
    with_a_role = {own.get(f"{role}_token_id") for role in (*_ROLES, "eot", "eom")}
    found = {}
    for token_id, token in enumerate(tokens):
        kind = kinds.get(token, _NORMAL)
        if kind not in (_NORMAL, _ADDED, _UNUSED) or not _MARKER.fullmatch(token):
            continue
        if token_id in with_a_role or (kind == _NORMAL and _BARRED.fullmatch(token)):
            found[token] = _CONTROL
        elif token in written:
            found[token] = _ADDED
    return found


def _write_templates(metadata: Fields, target: Path) -> None:
    for key, template in metadata.items():
        path = target / "chat_template.jinja" if key == _TEMPLATE else None
        label = key.removeprefix(f"{_TEMPLATE}.")
        if label.isidentifier():
            path = target / MORE_TEMPLATES / f"{label}.jinja" if label != key else None
        if path and isinstance(template, str):
            path.parent.mkdir(exist_ok=True)
            path.write_text(template, encoding="utf-8")


def _byte_level(own: Fields, ids: dict[str, int]) -> Any:
    way = SPLITTINGS[own["pre"]]
    tokenizer = Tokenizer(BPE(ids, _listed_merges(own, ids), ignore_merges=way.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in way.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.normalizer = normalizers.NFC() if way.composes else None
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _with_spaces_spelt(own: Fields, ids: dict[str, int], unknown: str | None) -> Any:
    """SentencePiece's kind."""
    merges = _listed_merges(own, ids) or _scored_merges(own.get("scores", ()), ids)
    unknown = unknown or ("<unk>" if "<unk>" in ids else None)
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = own.get("add_space_prefix", own["model"] == "llama")
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * has_prefix)
    return tokenizer


def _listed_merges(own: Fields, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (
        (line[:cut], line[cut + 1 :])
        for line in own.get("merges", ())
        if (cut := line.find(" ", 1)) > 0
    )
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _scored_merges(scores: list[float], ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    best_first = sorted(ids, key=lambda token: -scores[ids[token]] if scores else 0)
    return [
        (token[:cut], token[cut:])
        for token in best_first
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
