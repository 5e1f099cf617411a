"""Baton's version, at the bottom of the imports so that every layer may name it."""

VERSION = "0.1.0"
