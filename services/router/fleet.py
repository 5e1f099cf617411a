"""The workers that a gateway can use."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterable

from baton.proto.directory import WorkerInfo
from baton.services.router.member import Member
from baton.services.router.unlisted import Openings

SHORTLIST = 3

_log = logging.getLogger(__name__)


class Kind(dict[str, Member]):
    """Workers that can replace each other, by id."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self.members = list(members)
        super().__init__((member.id, member) for member in self.members)
        self.is_large = len(self) > 4 * SHORTLIST  # then a job weighs only some of them

    def sample(self) -> list[Member]:
        if not self.is_large:
            return self.members
        some = random.choices(self.members, k=SHORTLIST)  # quicker, and a repeat does no harm
        if all(member.alive for member in some):
            return some
        live = [member for member in self.members if member.alive]
        return random.sample(live, min(len(live), SHORTLIST))


class Fleet:
    """Redis says which workers to talk to. Only their own answers say whether they live."""

    def __init__(self, config_digest: str, peer_timeout: float, secret: str | None) -> None:
        self.members: dict[str, Member] = {}
        self.kinds: list[Kind] = []
        self.fingerprints: set[str] = set()
        self.is_large = False  # in any of its kinds
        self.unlisted = Openings()
        self._config_digest = config_digest
        self._peer_timeout, self._secret = peer_timeout, secret
        self._ignored: set[str] = set()

    def live(self) -> list[Member]:
        return [member for member in self.members.values() if member.alive]

    def update(self, listed: list[WorkerInfo]) -> None:
        ids = {info.id for info in listed}
        self._ignored &= ids
        for info in listed:
            if info.id not in self.members and info.id not in self._ignored:
                self._admit(info)
        for member in [each for each in self.members.values() if each.gone]:
            if member.id not in ids:
                _log.info("%s worker %s has left", member.info.role, member.id)
                self.members.pop(member.id).link.close()
        kinds: dict[object, list[Member]] = defaultdict(list)
        for member in self.members.values():
            info = member.info
            kinds[info.role, info.fingerprint, info.max_model_len, info.tasks].append(member)
        self.kinds = list(map(Kind, kinds.values()))
        self.fingerprints = {member.info.fingerprint for member in self.members.values()}
        self.is_large = any(kind.is_large for kind in self.kinds)

    def close(self) -> None:
        # Emptied first: closing a link makes its jobs look for another worker.
        members, self.members, self.kinds = self.members, {}, []
        for member in members.values():
            member.link.close()

    def _admit(self, info: WorkerInfo) -> None:
        try:
            self._check(info)
            member = Member(info, self._peer_timeout, self._secret, self.unlisted)
        except ValueError as error:
            self._ignored.add(info.id)
            _log.warning("ignoring %s worker %s: %s", info.role, info.id, error)
        else:
            self.members[info.id], member.link.others_answer = member, self._any_answers
            _log.info("%s worker %s has joined at %s", info.role, info.id, info.address)

    def _any_answers(self) -> bool:
        return any(member.alive and member.link.answers for member in self.members.values())

    def _check(self, info: WorkerInfo) -> None:
        if info.config_digest != self._config_digest:
            raise ValueError(f"its model, {info.model!r}, has another config.json than this one")
