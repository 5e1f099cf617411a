"""GGUF files, presented as the checkpoints of transformers. Only `tensors` needs torch."""
