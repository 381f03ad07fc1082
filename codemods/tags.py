"""Enumerations for the inner loops of the analysis.

Up to Python 3.11, reading a member of an `Enum` takes eight times as long as reading a class attribute, and hashing one
runs Python code. That came to a third of the time of `kpatch check`.
"""

from enum import auto
from typing import TYPE_CHECKING

__all__ = ["Tag", "auto"]

if TYPE_CHECKING:
    from enum import Enum as Tag
else:

    class Tag:
        """Each `auto()` in a subclass becomes a member. Members have a name, and nothing else of an `Enum`."""

        def __init_subclass__(cls) -> None:
            for name in [name for name, value in vars(cls).items() if isinstance(value, auto)]:
                member = cls()
                member.name = name
                setattr(cls, name, member)

        def __repr__(self) -> str:
            return f"{type(self).__name__}.{self.name}"

        def __reduce__(self) -> tuple[object, ...]:
            return getattr, (type(self), self.name)
