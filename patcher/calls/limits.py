"""The largest value of one of a script's integers at which every launch is right."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from codemods.findings import Finding
from patcher.calls.call import Call, Judged, Result

MAX_VALUE = 2**32
MAX_BYTES = 2**40
"""Of one tensor. A search goes no further than either."""
_GROWTH = 16
_DIVISORS = (*(2**power for power in range(13)), 3, 5, 7)


@dataclass(frozen=True)
class Obstacle:
    """A fault, or else the library's own refusal."""

    message: str
    path: Path
    line: int
    kernel: str | None = None
    rule: str | None = None
    launch: Judged | None = None


@dataclass(frozen=True)
class Limit:
    name: str
    value: int
    largest: int | None
    """0 if no value works. None if nothing fails up to `ceiling`."""
    obstacle: Obstacle | None = None
    step: int = 1
    """The library takes only multiples of this."""
    ceiling: int | None = None
    remark: str | None = None


def limit_of(call: Call, name: str) -> Limit:
    try:
        return _Search(call, name).limit()
    finally:
        call.forget()


class _Search:
    """It takes a fault to persist as a size grows. One config of each kernel leads the way, and all confirm the end."""

    def __init__(self, call: Call, name: str) -> None:
        self._call, self._name, self._own = call, name, call.script.integers[name]
        steps = sorted({step for step in (*_DIVISORS, self._own) if self._own % step == 0})
        self._step = next((step for step in steps if not _is_refused(self._at(self._own + step))), 1)
        self._remark: str | None = None

    def _at(self, value: int) -> Result:
        return self._call.result(**{self._name: value})

    def limit(self) -> Limit:
        good, bad, obstacle = 0, self._own, _obstacle(self._at(self._own), _one_of_each)
        if obstacle is None:
            bad, obstacle = self._grown()
        while obstacle := obstacle or _obstacle(self._at(bad), list):
            good = self._own if self._own < bad else 0
            bad, obstacle = self._first_failing(good, bad, obstacle)
            largest = bad - self._step
            earlier = largest and (_obstacle(self._at(largest), _one_of_each) or _obstacle(self._at(largest), list))
            if not earlier:
                return self._found(largest, obstacle)
            bad, obstacle = largest, earlier
        return self._found(None, None, bad)

    def _found(self, largest: int | None, obstacle: Obstacle | None, ceiling: int | None = None) -> Limit:
        unfollowed = self._at(value).skipped if (value := largest or ceiling) else []
        remark = self._remark or next((item.reason for item in unfollowed), None)
        return Limit(self._name, self._own, largest, obstacle, self._step, ceiling, remark)

    def _grown(self) -> tuple[int, Obstacle | None]:
        """A value that fails, or else the last that was tried."""
        value, factor = self._own, 2
        while factor > 1:
            before, after = self._at(value), self._at(value * factor)
            if obstacle := _obstacle(after, _one_of_each):
                return value * factor, obstacle
            if after.trace.ending:
                self._remark = f"at {value * factor:,} {after.trace.ending.cause}"
                break
            if factor == _GROWTH and [own.traced.key for own in before.launches] == [
                o.traced.key for o in after.launches
            ]:
                self._remark = "it changes no launch"
                return value * factor, None
            value *= factor
            room = min(_GROWTH, MAX_VALUE // value, MAX_BYTES // max(after.trace.largest_bytes, 1))
            factor = 1 << max(room.bit_length() - 1, 0)
        return value, None

    def _first_failing(self, good: int, bad: int, obstacle: Obstacle) -> tuple[int, Obstacle]:
        """Halving comes first, since a library may take only powers of two."""
        suspect = obstacle.launch
        while bad - good > self._step:
            middle = bad // 2 if bad > 2 * good else (good + bad) // 2
            if not good and bad > _GROWTH * self._step and not _is_refused(self._at(bad)):
                middle = bad // _GROWTH
            middle = max(middle - middle % self._step, good + self._step)
            if found := _obstacle(self._at(middle), lambda launches: _like(suspect, launches)):
                bad, obstacle = middle, found
            else:
                good = middle
        return bad, obstacle


def _one_of_each(launches: Iterable[Judged]) -> list[Judged]:
    """With every launch whose grid is too long, since that shows at no cost."""
    first: dict[object, Judged] = {}
    for launch in launches:
        first.setdefault((launch.kernel, launch.observed.site, bool(launch.observed.oversized)), launch)
    return list(first.values())


def _like(suspect: Judged | None, launches: Iterable[Judged]) -> list[Judged]:
    return [
        own
        for own in launches
        if suspect and (own.kernel, own.observed.site) == (suspect.kernel, suspect.observed.site)
    ]


def _is_refused(result: Result) -> bool:
    return result.trace.ending is not None and result.trace.ending.is_refusal


def _obstacle(result: Result, chosen: Callable[[Iterable[Judged]], list[Judged]]) -> Obstacle | None:
    """Of several faults, the one that is furthest past its limit."""
    if (ending := result.trace.ending) and ending.is_refusal:
        return Obstacle(ending.cause, *(ending.origin or (result.script.path, ending.line)))
    launches = chosen(result.launches)
    if refused := next((launch for launch in launches if launch.refusal), None):
        return Obstacle(refused.refusal or "", *refused.observed.site, refused.kernel[1], launch=refused)
    faults = [(fault, launch) for launch in launches for fault in launch.faults]
    if not faults:
        return None
    fault, launch = max(faults, key=lambda pair: _excess(pair[0]))
    return Obstacle(fault.message, fault.path, fault.line, fault.kernel, fault.rule, launch)


def _excess(fault: Finding) -> float:
    return max(abs(limit.threshold.scale) / limit.threshold.limit for limit in fault.limits)
