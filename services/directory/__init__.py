"""Everything in Redis: which workers exist, and which prefixes each has cached."""

from baton.services.directory.publisher import Publisher
from baton.services.directory.reader import Directory, Match

__all__ = ["Directory", "Match", "Publisher"]
