model: packed.tar.xz
system_prompt: Be brief.
stop_sequences: ["END"]
defaults:
  temperature: 0
  max_tokens: 6
  repetition_penalty: 2
engine_args:
  kv_cache_tokens: 512
max_concurrency: 4
