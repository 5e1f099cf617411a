"""Decides whether a job that has ended early is tried again, and notes whom it has failed at."""

import logging

from baton.proto.control import Ended
from baton.services.router.errors import ServingError
from baton.services.router.history import MAX_WORKERS_AT_RISK, Attempts, History
from baton.services.router.policy import Route

MAX_LOSSES = 8  # lost jobs of one choice; bounds the retries at workers that stay alive
MAX_REFUSALS = 3

_log = logging.getLogger(__name__)


def after_refusal(
    history: History, attempts: Attempts, route: Route, waited: float | None
) -> Attempts:
    """The retry's `Attempts` after a full queue. Raises ServingError if none is allowed.

    `waited` is the request's limit on its time in queues, if it has reached that.
    """
    if history.request.answered and not history.admitted:
        history.admitted = True
        return attempts
    if waited is not None:
        raise ServingError("busy", f"the request waited {waited:g} s in the workers' queues")
    if len(attempts.refused_by) + 1 == MAX_REFUSALS:
        raise ServingError("busy", "the workers' queues are full")
    return Attempts(attempts.losses, (*attempts.refused_by, route))


def after_failure(
    history: History,
    attempts: Attempts,
    route: Route,
    ended: Ended,
    culprit: str,
    at_risk: set[str],
) -> Attempts:
    """The retry's `Attempts` after any end but a full queue, or raises ServingError.

    `at_risk` are the workers that were computing the job.
    """
    if ended.error == "invalid":
        raise ServingError("invalid", ended.message)
    if ended.error == "held":
        return attempts
    if ended.error == "aborted":
        raise ServingError("unavailable", "a pause has aborted the request")
    request, history.admitted = history.request, True
    if ended.error in ("recalled", "kept"):
        return Attempts(attempts.losses, is_kept=ended.error == "kept")
    _log.warning("worker %s lost a job: %s", culprit, ended.message or "it ended early")
    request.lost_by.add(culprit)
    request.suspects |= at_risk
    # The decode worker may have begun on the prompt itself.
    if culprit != route.worker:
        request.replacement = route.worker
    if len(request.lost_by) >= MAX_WORKERS_AT_RISK or attempts.losses + 1 == MAX_LOSSES:
        times = max(len(request.lost_by), attempts.losses + 1)
        raise ServingError("unavailable", f"workers failed {times} times on this request")
    return Attempts(attempts.losses + 1)
