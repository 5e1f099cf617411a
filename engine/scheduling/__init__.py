"""Decides which sequences run in each step, and with how many tokens. No tensors."""
