"""An operator's chores with adapters."""

from collections.abc import Callable
from concurrent.futures import Future

from baton.engine.adapter_cache import AdapterCache, HeldAdapter
from baton.proto.control import Ended, Operate


def operate_adapter(
    request: Operate, cache: AdapterCache | None, answer: Callable[[Ended], None]
) -> None:
    """`answer` may be called later, from another thread."""

    def note_read(read: Future[HeldAdapter]) -> None:
        error = read.exception()
        answer(Ended(request.job, "invalid", str(error)) if error else Ended(request.job))

    if cache is None:
        answer(Ended(request.job, "invalid", "this worker was started without --enable-lora"))
    elif request.adapter is None:
        answer(Ended(request.job, "invalid", "no adapter was named"))
    elif request.chore == "load-adapter":
        cache.read(request.adapter).add_done_callback(note_read)
    else:
        cache.drop(request.adapter)
        answer(Ended(request.job))
