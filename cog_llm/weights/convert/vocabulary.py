"""The tokenizer file from which the CPU engine learns each token's bytes, to enforce schemas.

OpenVINO's own tokenizer converter leaves SentencePiece tokens spelt as `▁a` and `<0x0A>`, so a
grammar would judge the spelling and not the bytes, and it fails on some tokenizers altogether.
This writes the same table that decodes replies.
https://github.com/openvinotoolkit/openvino_tokenizers/tree/master/python/openvino_tokenizers
"""

from pathlib import Path

from ...system.telemetry import switch_off_telemetry
from ...text.tokenizer import Tokenizer
from ..model import VOCABULARY_FILE, VOCABULARY_NAME


def write_vocabulary(tokenizer_folder: Path, vocab_size: int | None, target: Path) -> None:
    """Save in `target` a detokenizer graph that maps each token id to its bytes."""
    switch_off_telemetry()
    import openvino as ov
    from openvino_tokenizers.tokenizer_pipeline import FuseStep, TokenizerPipeline, VocabDecoderStep
    from openvino_tokenizers.utils import change_inputs_type

    tokenizer = Tokenizer.load(tokenizer_folder)
    # Special tokens and the model's padding have no bytes, and so a grammar never allows them.
    size = vocab_size or tokenizer.backend.get_vocab_size()
    pieces = [tokenizer.token_bytes[token_id] for token_id in range(size)]
    pipeline = TokenizerPipeline()
    # The graph does not compile with nothing to skip, so it skips an id that does not exist.
    pipeline.add_steps([VocabDecoderStep(pieces, skip_tokens=[size]), FuseStep()])
    graph = change_inputs_type(pipeline.get_detokenizer_ov_subgraph(), ov.Type.i64)
    graph.set_friendly_name(VOCABULARY_NAME)
    ov.save_model(graph, target / VOCABULARY_FILE)
