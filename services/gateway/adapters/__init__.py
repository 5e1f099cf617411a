"""The names under which the gateways of a cluster serve LoRA adapters."""
