"""Why a script cannot be followed further."""


class Stop(BaseException):
    """No `except Exception` of the script's swallows it."""


class NeedsData(Stop):
    def __init__(self, use: str) -> None:
        super().__init__(f"it needs real data, for {use} on a tensor that is large or that a kernel wrote")


class CallsExtension(Stop):
    def __init__(self, name: str) -> None:
        super().__init__(f"it calls the compiled extension {name}, whose kernels cannot be followed")


class UnknownFloat(float):
    """A loss, say. It may be printed and added up, but nothing may be decided by it."""

    def __new__(cls) -> "UnknownFloat":
        return super().__new__(cls, "nan")

    def _derived(self, *_: object) -> "UnknownFloat":
        return self

    def _decide(self, *_: object) -> bool:
        raise NeedsData("a test of .item()")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _derived
    __neg__ = __abs__ = _derived
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __int__ = _decide
    __hash__ = float.__hash__
