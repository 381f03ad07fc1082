"""How far an ordering reaches, and what a signal or a wait can lack."""

from enum import Enum, IntEnum


class Scope(IntEnum):
    """The threads that an atomic or a fence orders accesses for. Each scope holds the ones before it."""

    WARP = 1
    BLOCK = 2
    CLUSTER = 3
    DEVICE = 4
    SYSTEM = 5


class Lack(Enum):
    """The links between one block's writes and another's reads, in the order that they are passed."""

    BARRIER_BEFORE = "barrier"
    RELEASE = "release"
    ACQUIRE = "acquire"
    BARRIER_AFTER = "barrier after the wait"
