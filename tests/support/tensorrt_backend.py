"""A stand-in for Triton's `tensorrtllm` backend, as a Python model in real Triton.

It enforces the real backend's rules for the version in its `version` file, and writes what it
understood of each request to `requests.jsonl`. Its reply is the prompt's own ids.
"""

import json
import os
from pathlib import Path

import numpy as np
import triton_python_backend_utils as backend

HERE = Path(os.environ["STAND_IN_FOLDER"])
FINAL = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def require(condition, message):
    if not condition:
        raise ValueError(message)


def word_list(flat):
    require(len(flat) % 2 == 0, "Sparse list must not have odd length")
    ids = flat[: len(flat) // 2]
    offsets = [n for n in flat[len(flat) // 2 :] if n != -1]
    require(offsets == sorted(set(offsets)), "Sparse list must not have non-increasing offsets")
    require(max(offsets, default=0) <= len(ids), "Sparse list must not have out-of-bound offsets")
    return [ids[start:end] for start, end in zip([0, *offsets], offsets, strict=False)]


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        version = tuple(map(int, (HERE / "version").read_text().split(".")[:2]))
        values = {key: item["string_value"] for key, item in config["parameters"].items()}
        require("${" not in args["model_config"], "a placeholder is left")
        require(config["model_transaction_policy"]["decoupled"], "Streaming needs decoupled mode")
        require(values["gpt_model_type"] == "inflight_fused_batching", "Invalid gpt_model_type")
        outputs = {item["name"] for item in config["output"]}
        require({"output_ids", "sequence_length"} <= outputs, "an output must be present")
        if version >= (0, 19):
            needed = {"tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"}
            require(needed <= values.keys(), "Cannot find parameter")
        folder = os.fsdecode(values["gpt_model_path"].encode())
        engine = json.loads(Path(folder, "config.json").read_text())
        ranks = int(os.environ["OMPI_COMM_WORLD_SIZE"])
        require(ranks == engine["pretrained_config"]["mapping"]["world_size"], "wrong world size")
        self.vocab_size = engine["pretrained_config"]["vocab_size"]
        self.max_input = engine["build_config"]["max_num_tokens"]
        self.excludes_input = values.get("exclude_input_in_output") == "true"
        new = version >= (0, 20)
        self.names = {"seed": "seed" if new else "random_seed"}
        self.names["min_tokens"] = "min_tokens" if new else "min_length"
        (HERE / f"parameters-{os.environ['OMPI_COMM_WORLD_RANK']}.json").write_text(
            json.dumps(values)
        )

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            try:
                ids = self.reply(
                    {t.name(): t.as_numpy().ravel().tolist() for t in request.inputs()}
                )
            except ValueError as error:
                sender.send(backend.InferenceResponse([], backend.TritonError(str(error))), FINAL)
                continue
            # The first event has several ids, the others one, and the last none.
            for piece in (ids[:2], *([i] for i in ids[2:]), []):
                tensors = [backend.Tensor("output_ids", np.array([[piece]], np.int32))]
                tensors.append(
                    backend.Tensor("sequence_length", np.array([[len(piece)]], np.int32))
                )
                sender.send(backend.InferenceResponse(tensors))
            sender.send(flags=FINAL)

    def reply(self, tensors):
        def one(name, default=None):
            return tensors.get(self.names.get(name, name), [default])[0]

        ids = tensors["input_ids"]
        top_p = one("runtime_top_p")
        end_id = one("end_id", -1)
        require(one("streaming") and one("input_lengths") == len(ids), "malformed request")
        require(one("exclude_input_in_output", self.excludes_input), "the prompt would come back")
        too_long = f"Prompt length ({len(ids)}) exceeds maximum input length ({self.max_input})"
        require(len(ids) <= self.max_input, too_long)
        require(top_p is None or 0 < top_p <= 1, "Assertion failed: topP")
        require(
            min(one("runtime_top_k", 0), one("temperature", 0), one("min_tokens", 0)) >= 0, "< 0"
        )
        require(one("repetition_penalty", 1) > 0, "Assertion failed: repetitionPenalty")
        bad_end = f"EndId ({end_id}) is not within acceptable range [-1, {self.vocab_size})."
        require(-1 <= end_id < self.vocab_size, bad_end)
        biases = tensors.get("embedding_bias", [0] * self.vocab_size)
        require(len(biases) == self.vocab_size, "The embedding bias shape is not as expected.")
        understood = {
            "biases": {str(token_id): bias for token_id, bias in enumerate(biases) if bias},
            "input_ids": ids,
            "greedy": one("runtime_top_k") == 1 or not (one("runtime_top_k") or top_p),
            "seed": one("seed"),
            "min_tokens": one("min_tokens"),
            "ends": [[end_id], *word_list(tensors.get("stop_words_list", []))],
        }
        with (HERE / "requests.jsonl").open("a") as log:
            print(json.dumps(understood), file=log)
        return ids[: one("request_output_len")]
