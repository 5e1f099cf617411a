"""LoRA adapters: in host memory, in the device's slots, and in a batch."""
