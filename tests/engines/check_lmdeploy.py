"""Opt-in: what we send to LMDeploy, judged by its real package, which needs no GPU for this.

COG_LLM_TEST_LMDEPLOY=/its/environment/bin/python scripts/test tests/engines/check_lmdeploy.py
"""

import json
import os
import subprocess

import psutil

from cog_llm import LLM
from tests.support import ROOT
from tests.support.processes import descendants
from tests.support.stand_ins import PNG
from tests.support.tiny_tokenizer import write_model

ENGINE_ARGS = {"backend": "pytorch", "cache_max_entry_count": 0.5, "quant_policy": 8}
ENGINE_ARGS |= {"vision_max_batch_size": 4, "eager_mode": None, "dtype": "float16"}
INPUTS = [
    {},
    {"temperature": 0},
    {
        "temperature": 2,
        "top_p": 0,
        "top_k": 40,
        "min_p": 0.1,
        "seed": 2**64 - 1,
        "repetition_penalty": 1.2,
    },
    {"min_tokens": 2, "stop_token_ids": [7], "stop": ["x"], "seed": 0},
    {"ignore_eos": True, "logprobs": 0},
    {"json_schema": {"type": "object", "properties": {"ok": {"type": "boolean"}}}},
    {"regex": "[a-z]+"},
    {"image": PNG},
    {"image": PNG, "logprobs": 0, "max_tokens": 10**6, "chat_template_kwargs": {"mood": "calm"}},
]


async def test_its_parser_and_request_models_accept_all_that_we_send(stand_ins, tmp_path):
    model = write_model(tmp_path / "model", vision_config={})
    settings = {"world_size": 2, "context_length": 200, "engine_args": ENGINE_ARGS}
    bodies = []
    async with LLM(model, **stand_ins.settings("lmdeploy"), **settings) as llm:
        (server,) = descendants(llm._pipeline.supervisor.process.child.pid)
        words = psutil.Process(server.pid).cmdline()
        for inputs in INPUTS:
            await llm.generate("Hi", **{"max_tokens": 3} | inputs)
            bodies.append(stand_ins.last_request())
    # These show that the judge can say no.
    wrong = [bodies[0] | {"min_tokens": 1}, bodies[0] | {"top_p": 2}, bodies[0] | {"seed": "x"}]
    judged = subprocess.run(
        [os.environ["COG_LLM_TEST_LMDEPLOY"], "-P", ROOT / "tests/support/lmdeploy_judge.py"],
        input=json.dumps({"words": words[words.index("serve") :], "bodies": bodies + wrong}),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    complaints = json.loads(judged.stdout.splitlines()[-1])
    assert complaints[: len(bodies)] == [""] * len(bodies)
    assert all(complaints[len(bodies) :])
