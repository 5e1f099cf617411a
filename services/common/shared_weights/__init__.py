"""Weights that workers share: on a card they map a holder's memory, and on a CPU one file."""
