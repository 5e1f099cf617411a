"""Runs an operator's commands: resetting the prefix cache, profiling, and loading adapters."""

from collections.abc import Callable
from concurrent.futures import Future

from baton.engine.adapters.cache import HeldAdapter
from baton.engine.engine import Engine
from baton.proto.control import AdminJob, Ended
from baton.services.worker.profiler import Profiler


def run_admin_job(
    request: AdminJob, engine: Engine, profiler: Profiler, answer: Callable[[Ended], None]
) -> None:
    """Runs the command and gives the result to `answer`, perhaps later and from another thread."""

    def on_read(read: Future[HeldAdapter]) -> None:
        error = read.exception()
        answer(Ended(request.job, "invalid", str(error)) if error else Ended(request.job))

    path = ""
    try:
        if request.command == "reset-prefix-cache":
            engine.reset_caches()
        elif request.command in ("start-profile", "stop-profile"):
            path = profiler.start() if request.command == "start-profile" else profiler.stop()
        elif engine.adapters is None:
            raise ValueError("this worker was started without --enable-lora")
        elif request.adapter is None:
            raise ValueError("no adapter was named")
        elif request.command == "unload-adapter":
            engine.adapters.drop(request.adapter)
        else:
            engine.adapters.read(request.adapter).add_done_callback(on_read)
            return
    except ValueError as error:
        answer(Ended(request.job, "invalid", str(error)))
    else:
        answer(Ended(request.job, message=path))
