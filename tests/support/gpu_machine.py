"""A machine that looks like NVIDIA's image: real Triton and mpirun, with a stand-in backend."""

import json
import os
from pathlib import Path

from cog_llm.engines.openvino.runtime import Runtime
from cog_llm.engines.triton.command import find_mpirun

from .tiny_models import VOCAB
from .tiny_tokenizer import write_tokenizer

# Changes one word of the generated config, and then becomes the real tritonserver.
SWAP_THE_BACKEND = """#!/bin/sh
model=${2#--model-repository=}/tensorrt_llm
flock "$model" sh -c '
    sed -i "s/^backend: \\"tensorrtllm\\"/backend: \\"python\\"/" "$0/config.pbtxt"
    ln -sf "$STAND_IN" "$0/1/model.py.new" && mv "$0/1/model.py.new" "$0/1/model.py"
' "$model"
exec "$REAL_TRITONSERVER" "$@"
"""


def write_engine(folder, version="1.2.1", world_size=1, **build):
    mapping = {"world_size": world_size, "tp_size": world_size, "pp_size": 1, "cp_size": 1}
    config = {
        "version": version,
        "pretrained_config": {
            "vocab_size": VOCAB,
            "max_position_embeddings": 8192,
            "mapping": mapping,
        },
        "build_config": {
            "max_input_len": 16,
            "max_seq_len": 256,
            "max_num_tokens": 128,
            "max_batch_size": 8,
            "plugin_config": {"context_fmha": True, "remove_input_padding": True},
        }
        | build,
    }
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    for rank in range(world_size):
        (folder / f"rank{rank}.engine").write_bytes(b"engine")
    return folder


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
    return path


class GpuMachine:
    def __init__(self, folder, version="1.2.1", gpus=1):
        self.folder = folder
        runtime = Runtime.find()
        backends = runtime.write_backends(folder)
        (backends / "tensorrtllm").mkdir()
        (backends / "tensorrtllm" / "libtriton_tensorrtllm.so").touch()
        tritonserver = write_program(folder / "bin" / "tritonserver", SWAP_THE_BACKEND)
        (folder / "version").write_text(version)
        (folder / f"lib/python3.12/site-packages/tensorrt_llm-{version}.dist-info").mkdir(
            parents=True
        )
        listing = "".join(f"echo 'GPU {n}: Stand-in (UUID: GPU-{n})'\n" for n in range(gpus))
        write_program(folder / "bin" / "nvidia-smi", f"#!/bin/sh\n{listing}")
        (folder / "bin" / "mpirun").symlink_to(find_mpirun(prefer_wheel=True))
        stub = runtime.write_environment(folder)
        self.env = {
            "PATH": os.pathsep.join([str(folder / "bin"), stub["PATH"]]),
            "LD_LIBRARY_PATH": stub["LD_LIBRARY_PATH"],
            "COG_LLM_TRITONSERVER": str(tritonserver),
            "REAL_TRITONSERVER": str(runtime.tritonserver),
            "STAND_IN": str(Path(__file__).with_name("tensorrt_backend.py")),
            "TRITONSERVER_BACKEND_DIR": str(backends),
            "CUDA_VISIBLE_DEVICES": "0,1,2,3",
            "STAND_IN_FOLDER": str(folder),
        }

    def use(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    def last_request(self):
        return json.loads((self.folder / "requests.jsonl").read_text().splitlines()[-1])

    def parameters(self, rank=0):
        return json.loads((self.folder / f"parameters-{rank}.json").read_text())
