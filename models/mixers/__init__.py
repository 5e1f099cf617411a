"""Mixers: the part of a layer through which tokens see earlier ones, such as attention."""
