"""Heads: what turns hidden states into logits, embeddings or drafts."""
