"""The tokenizer over HTTP, in vLLM's form."""
