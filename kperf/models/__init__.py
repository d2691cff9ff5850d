"""Model configs, GGUF files, quantization and sharding, and the minimum time of a model's step."""
