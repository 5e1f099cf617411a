"""The pull of KV that another worker already has: a cached prefix, or a migrating request."""

from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Ended, Lend, Output
from baton.proto.kv import Destination
from baton.services.worker.transfer.pull import Pull, Pulls, loggable_reason


class Borrow(Pull):
    """A pull in which the source sends as long a prefix as it has, and computes nothing."""

    computes = False

    def __init__(self, pulls: Pulls, seq: Sequence, source: str) -> None:
        # The last token must run here, to give the logits for the next one.
        super().__init__(pulls, seq, source, len(seq.tokens) - 1)
        self._source_end = self._end  # of the prefix that the source has, once it has said
        self._asked_again = False

    def on_reply(self, reply: Output | Ended) -> None:
        if isinstance(reply, Output) or reply.error:
            self._fail(loggable_reason(reply) if isinstance(reply, Ended) else "it sent a token")
            return
        self._source_end = min(reply.sent_tokens, self._end)
        self._restart_deadline()
        if self._is_complete():
            self.give_up()
        elif self._is_all_or_nothing and self._source_end < self._end:
            self._ask_for_less()

    def _ask_for_less(self) -> None:
        """Starts again, once, with the source's shorter prefix, which needs other blocks."""
        if self._asked_again:
            self.give_up()
        else:
            self.close()
            self._end, self._asked_again = self._source_end, True
            self.begin()

    def _request(self, destination: Destination) -> Lend:
        seq = self._seq
        return Lend(self._id, seq.tokens[: self._end], destination, seq.params.scope, seq.items)

    def _is_complete(self) -> bool:
        return self._num_usable_tokens >= self._source_end

    def _resume(self) -> None:
        count = self._num_usable_tokens
        self._pulls.borrowed_tokens += count - self._seq.num_computed_tokens
        self._seq.cached_tokens = count
        self._pulls.queues.stop_receiving(self._seq, count, None)
