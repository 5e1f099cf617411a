"""The workers that a gateway can use."""

import logging
from collections import defaultdict

from baton.proto.directory import WorkerInfo
from baton.services.router.member import Member

_log = logging.getLogger(__name__)


class Fleet:
    """Redis says which workers to talk to. Only their own answers say whether they live."""

    def __init__(self, config_digest: str, peer_timeout: float, secret: str | None) -> None:
        self.members: dict[str, Member] = {}
        self.kinds: list[dict[str, Member]] = []  # grouped with those that can replace them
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
        kinds: dict[object, dict[str, Member]] = defaultdict(dict)
        for member in self.members.values():
            info = member.info
            kinds[info.role, info.fingerprint, info.max_model_len][member.id] = member
        self.kinds = list(kinds.values())

    def close(self) -> None:
        # Emptied first: closing a link makes its jobs look for another worker.
        members, self.members, self.kinds = self.members, {}, []
        for member in members.values():
            member.link.close()

    def _admit(self, info: WorkerInfo) -> None:
        try:
            self._check(info)
            self.members[info.id] = Member(info, self._peer_timeout, self._secret)
        except ValueError as error:
            self._ignored.add(info.id)
            _log.warning("ignoring %s worker %s: %s", info.role, info.id, error)
        else:
            _log.info("%s worker %s has joined at %s", info.role, info.id, info.address)

    def _check(self, info: WorkerInfo) -> None:
        if info.config_digest != self._config_digest:
            raise ValueError(f"its model, {info.model!r}, has another config.json than this one")
