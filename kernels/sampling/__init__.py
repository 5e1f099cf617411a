"""From logits to tokens: masks, noise, sampling, and accepting drafts."""
