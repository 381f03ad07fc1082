"""Why a script cannot be followed further."""


class Stop(BaseException):
    """No `except Exception` of the script's swallows it."""


class NeedsData(Stop):
    def __init__(self, use: str) -> None:
        super().__init__(f"it needs real data, for {use} on a tensor that is large or that a kernel wrote")


class CallsExtension(Stop):
    def __init__(self, name: str) -> None:
        super().__init__(f"it calls the compiled extension {name}, whose kernels cannot be followed")
