"""Products with a weight matrix: 16-bit, unpacked from 4 or 8 bits, W8A8, and LoRA."""
