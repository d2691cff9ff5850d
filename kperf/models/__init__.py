"""Model configs, GGUF files, quantization and sharding, and the least time that a step can take."""
