"""Numbers that the host reads from a tensor whose values are not known."""

import dis
import itertools
import linecache
import sys
from collections.abc import Sequence
from types import FrameType

from patcher.verify.worker.tracing.stops import NeedsData

_BETWEEN = ("patcher.", "torch.overrides", "torch.utils._device")


class Unknown:
    """A loss or a count of errors, say. It may be printed, added up and asserted, but it may decide nothing."""

    def _derived(self, *_: object) -> "Unknown":
        return self

    def _compared(self, _: object) -> "Unknown":
        return Unknown()

    def _needed(self) -> int:
        raise NeedsData(".item()")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _derived
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _derived
    __neg__ = __abs__ = __round__ = __and__ = __rand__ = __or__ = __ror__ = _derived
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _compared  # type: ignore[assignment]
    __index__ = __ceil__ = __floor__ = bit_length = _needed
    __hash__ = object.__hash__

    def __int__(self) -> int:
        """Python makes a plain number of the result, so only a line that prints it may have one."""
        frame = _reader()
        is_printed = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("print(")
        return 0 if is_printed else self._needed()

    def __float__(self) -> float:
        return float(self.__int__())

    def __format__(self, _: str) -> str:
        return "?"

    def __bool__(self) -> bool:
        if (passing := _passing(_reader())) is None:
            raise NeedsData("a test")
        return passing


class UnknownFloat(Unknown, float):  # type: ignore[misc]
    def __new__(cls) -> "UnknownFloat":
        return float.__new__(cls, "nan")


def _reader() -> FrameType:
    """The frame that asks for the number."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_BETWEEN):
        frame = frame.f_back
    return frame


def _passing(frame: FrameType) -> bool | None:
    """The outcome that goes on, if the frame is at a test whose other outcome only raises, as an `assert` does."""
    code = list(dis.get_instructions(frame.f_code))

    def onward(offset: int) -> list[dis.Instruction]:
        return [own for own in code if own.offset >= offset and own.opname not in ("TO_BOOL", "EXTENDED_ARG")]

    jump, *following = onward(frame.f_lasti)
    if not jump.opname.startswith("POP_JUMP"):
        return None
    must_jump, must_stay = _only_raises(following), _only_raises(onward(jump.argval))
    return None if must_jump == must_stay else must_jump == jump.opname.endswith("TRUE")


def _only_raises(code: Sequence[dis.Instruction]) -> bool:
    straight = itertools.takewhile(lambda own: own.opcode not in dis.hasjrel and "RETURN" not in own.opname, code)
    return any(own.opname == "RAISE_VARARGS" for own in straight)
