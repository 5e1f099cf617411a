"""From a model's name to its files, its config, its tokenizer and its tensors."""
