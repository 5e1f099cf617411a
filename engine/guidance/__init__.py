"""What steers sampling from the host: grammars, bans and logits processors."""
