"""One version of a kernel at one launch site: which instantiation it starts, and with what."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from codemods.core.obligations import ValueFits, value_obligations
from codemods.cuda.analysis import Analysis, Kernel, View
from codemods.cuda.launches import Launch as Site
from codemods.cuda.types import Kind, builtin
from codemods.cuda.values import Op, Value, ancestors
from patcher.verify.cuda.arguments import Argument, NoLaunch, arguments_of, picks_an_element
from patcher.verify.cuda.building import Built
from patcher.verify.cuda.changes import instantiations
from patcher.verify.cuda.evaluation import Evaluation, OpenLaunch
from patcher.verify.cuda.jobs import Launch, Program, Triple
from patcher.verify.cuda.ptx import Entry, alone
from patcher.verify.cuda.sizing import float_of, host_inputs

_MAX_THREADS = 1024
_AMPLE_SHARED = 96 * 1024


@dataclass(eq=False)
class Version:
    analysis: Analysis
    kernel: Kernel
    site: Site
    entry: Entry
    built: Built

    @cached_property
    def view(self) -> View:
        return self.analysis.view(self.kernel.function, self.site)

    @cached_property
    def arguments(self) -> list[Argument]:
        return arguments_of(self.analysis.sources, self.view, self.entry)

    @cached_property
    def obligations(self) -> list[ValueFits]:
        """The device's own, since a launch is given the host's results in exact arithmetic."""
        everything = value_obligations(OpenLaunch(self.view).program())
        return [own for own in everything if isinstance(own.node.source, Value) and own.node.source.on_device]

    def wrapping(self, evaluation: Evaluation) -> dict[Value, ValueFits]:
        """The 32-bit values that do not fit."""
        broken = evaluation.broken(self.obligations)
        return {own.node.source: own for own in broken if isinstance(own.node.source, Value)}

    @cached_property
    def program(self) -> Program:
        slots = tuple(argument.slot for argument in self.arguments)
        return Program(self.entry.symbol, alone(self.built.ptx, self.entry.symbol), self.built.cubin, slots)

    @cached_property
    def constants(self) -> dict[str, int]:
        """The symbols that the instantiation settles."""
        found = {}
        for parameter, text in zip(
            self.kernel.function.template_parameters, self.entry.template_arguments, strict=False
        ):
            value, number = self.view.trace.template_parameters.get(parameter.name), template_number(text)
            if value and number is not None and value.origin.op in (Op.SYMBOL, Op.CALL):
                found[value.origin.data.key] = number
            elif (type_ := builtin(text)) and type_.bits:
                found[f"sizeof({parameter.name})"] = type_.bits // 8
        return found

    def extents(self, evaluation: Evaluation, which: str) -> Triple:
        x, y, z = (evaluation.number(size) for size in self.site.extents(which))
        return x, y, z

    def launch(self, evaluation: Evaluation, program: int) -> Launch:
        grid, block = self.extents(evaluation, "grid"), self.extents(evaluation, "block")
        if min(*grid, *block) < 1 or math.prod(block) > (self.entry.max_threads or _MAX_THREADS) or grid[0] >= 2**31:
            raise NoLaunch(f"the sizes give a grid of {grid} with blocks of {block}")
        scalars: dict[str, float] = {}
        for argument in (argument for argument in self.arguments if argument.slot.format != "P"):
            is_enum = argument.type.kind is Kind.UNKNOWN or argument.type.name == "enum"
            value = argument.value
            if is_enum or picks_an_element(self.view, argument):
                scalars[argument.slot.name] = 0
            elif argument.type.kind is Kind.FLOAT:
                scalars[argument.slot.name] = float_of(value, evaluation) if value else 1.0
            else:
                scalars[argument.slot.name] = evaluation.number(value) if value else 1
        return Launch(program, grid, block, self._shared_bytes(evaluation), scalars)

    def _shared_bytes(self, evaluation: Evaluation) -> int:
        size = self.site.shared_bytes
        if not self.entry.dynamic_shared:
            return 0
        guessed = size is None or any(
            v.op is Op.CALL or (v.op is Op.SYMBOL and v.data.constant and v.data.key not in self.constants)
            for v in ancestors([size], host_inputs)
        )
        wanted = max(evaluation.number(size) if size else 0, _AMPLE_SHARED * guessed)
        if wanted > 2 * _AMPLE_SHARED and not guessed:
            raise NoLaunch(f"the sizes need {wanted:,} bytes of shared memory")
        return min(wanted, 2 * _AMPLE_SHARED)


def template_number(text: str) -> int | None:
    found = re.fullmatch(r"(?:\(.*\))?(-?\d+)[ul]*", {"true": "1", "false": "0"}.get(text, text))
    return int(found[1]) if found else None


def _misfits(site: Site, entry: Entry) -> int:
    """A dispatch macro is read for its first case only, so a launch that does not fit may still be the nearest."""

    def differs(given: Value, text: str) -> bool:
        number, type_ = template_number(text), builtin(text)
        if given.op is Op.TYPE and given.type.bits and type_:
            return (type_.kind, type_.bits) != (given.type.kind, given.type.bits)
        return None not in (given.number, number) and given.number != number

    return sum(map(differs, site.callee.template_arguments, entry.template_arguments))


def versions(analysis: Analysis, kernel: Kernel, built: Built) -> Iterator[Version]:
    """The instantiations that a launch fits exactly, if there are any."""
    found = []
    for entry in instantiations(built.ptx, kernel) if kernel.launches else ():
        site = min(kernel.launches, key=partial(_misfits, entry=entry))
        found.append(Version(analysis, kernel, site, entry, built))
    exact = [version for version in found if not _misfits(version.site, version.entry)]
    return iter(exact or found)
