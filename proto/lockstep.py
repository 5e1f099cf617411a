"""The messages by which the first ranks of replicas that share experts take steps together.

Steps are numbered from 0. The first replica collects the offers, and answers.
"""

from msgspec import Struct

from baton.proto.steps import GraphSizes


class StepOffer(Struct, frozen=True, tag=True):
    """A replica is ready for the next step, which these graphs would hold."""

    replica: int
    graphs: GraphSizes


class StepCall(Struct, frozen=True, tag=True):
    """Another replica waits for this one's offer."""

    step: int


class StepStart(Struct, frozen=True, tag=True):
    """All replicas have made their offers, and these graphs hold them all."""

    graphs: GraphSizes


class ReplicaLeft(Struct, frozen=True, tag=True):
    """A replica has drained, and from now on takes only empty steps."""

    replica: int


LockstepMessage = StepOffer | StepCall | StepStart | ReplicaLeft
