"""Chooses workers for each request, and fails over between them. A library in every gateway."""

from baton.services.router.errors import ServingError
from baton.services.router.generation import Generation
from baton.services.router.history import Admission, Unfinished
from baton.services.router.router import ModelLimits, Router
from baton.services.router.trace import Trace

__all__ = [
    "Admission",
    "Generation",
    "ModelLimits",
    "Router",
    "ServingError",
    "Trace",
    "Unfinished",
]
