"""Reads tool calls, in any format, and turns their arguments into JSON while they are written."""
