"""The OpenVINO pipeline alone, as the CPU engine sets it up, in a process of its own.

For each line of `STREAMS REQUESTS TOKENS` on its input, it prints tokens/s.
"""

import itertools
import random
import sys
import time

import numpy as np
import openvino as ov
import openvino_genai as genai

numbers = itertools.count()


def load(folder):
    config = genai.SchedulerConfig()
    config.num_kv_blocks = 321
    config.max_num_seqs = 64
    config.max_num_batched_tokens = 128
    config.dynamic_split_fuse = config.enable_prefix_caching = True
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    return genai.ContinuousBatchingPipeline(folder, config, "CPU", exact)


def tokens_per_second(pipeline, streams, requests, tokens):
    config = genai.GenerationConfig()
    config.max_new_tokens = tokens
    config.ignore_eos = True
    started = time.perf_counter()
    count = 0
    for _ in range(requests // streams):
        prompts = np.array(random.choices(range(100, 40000), k=streams * 64)).reshape(-1, 1, 64)
        handles = [pipeline.add_request(next(numbers), ov.Tensor(ids), config) for ids in prompts]
        while pipeline.has_non_finished_requests():
            pipeline.step()
        count += sum(len(handle.read_all()[0].generated_ids) for handle in handles)
    assert count == requests * tokens
    return count / (time.perf_counter() - started)


if __name__ == "__main__":
    loaded = load(sys.argv[1])
    for line in sys.stdin:
        print(tokens_per_second(loaded, *map(int, line.split())), flush=True)
