"""Neighbouring versions can mix, because readers skip the fields that they do not know."""

import msgspec
import pytest

from baton.proto.codec import Decoder, encode
from baton.proto.control import Ended, FromWorker, Generate, Load, Output, Report, Status, ToWorker
from baton.proto.sampling import SamplingParams


def with_more_fields(value):
    """As a later version would send it."""
    if isinstance(value, list):
        return list(map(with_more_fields, value))
    if not isinstance(value, msgspec.Struct):
        return value
    fields = {name: with_more_fields(getattr(value, name)) for name in value.__struct_fields__}
    config = value.__struct_config__
    if config.array_like:
        return [*fields.values(), "new"]
    return fields | {"new": [1]} | ({config.tag_field: config.tag} if config.tag else {})


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (ToWorker, Generate(job=1, prompt=[2], params=SamplingParams(max_tokens=3))),
        (FromWorker, Report([Output(1, 0, 0, [4])], [Ended(1)])),
        (FromWorker, Status("a", "ready", Load(running=2))),
    ],
)
def test_unknown_fields_are_ignored(kind, message):
    frame = encode(with_more_fields(message))
    assert frame.count(b"new") >= 2
    assert Decoder(kind).decode(frame) == message
