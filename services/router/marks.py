"""Tells workers which conversations to keep in their prefix caches."""

from collections.abc import Collection, Sequence

from baton.proto.control import Mark
from baton.proto.hashing import chain_hashes, chain_root
from baton.proto.media import MediaItem
from baton.services.router.prefix_lookup import PrefixLookup
from baton.services.router.worker_view import WorkerView


def send_mark(
    workers: Collection[WorkerView],
    prefix: PrefixLookup,
    prompt: list[int],
    output: list[int],
    cached_tokens: int,
    scope: str,
    media: Sequence[MediaItem],
    owner: str,
    seconds: float,
) -> None:
    """Marks a prompt and its reply on the `workers` that have computed them. It may be lost."""
    if not (able := [each for each in workers if each.info.takes_marks and each.alive]):
        return
    known = prefix.hash(fingerprint := able[0].info.fingerprint)
    # The last token never went through the model, so it has no KV.
    more = chain_hashes(chain_root(fingerprint, scope), prompt + output[:-1], known, media)
    mark = Mark(b"".join(known + more), len(prompt), cached_tokens, owner, seconds)
    for worker in able:
        worker.link.command(mark)
