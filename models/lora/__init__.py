"""LoRA adapters: their files, their factors, and the slots that hold them on a device."""
