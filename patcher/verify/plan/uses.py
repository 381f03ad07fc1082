"""What a kernel does with each parameter, which decides what can be passed for it."""

import operator
from enum import Enum, auto
from functools import cached_property

from codemods.priors import names, seeds
from codemods.priors.model import Role
from codemods.triton.addresses import arms, magnitude_inputs
from codemods.triton.analysis import Kernel
from codemods.triton.intrinsics import FLOAT_MATH
from codemods.triton.launches import Launch
from codemods.triton.protocols import protocol_steps
from codemods.triton.tensors import stride_source
from codemods.triton.values import Op, Value, ancestors, before_loads, comparisons
from patcher.verify.jobs import Scalar

_COUNTS = frozenset({Op.PID, Op.PROGRAMS, Op.ARANGE, Op.COUNTER, Op.BLOCK_INDEX})
_INTEGERS_ONLY = frozenset({Op.DIV, Op.CDIV, Op.MOD, Op.SHL, Op.SHR, Op.POW2})
REARRANGING = frozenset({"interleave", "join", "split", "cat", "item"})
_MAX_RANK = 16
_LOGIC = frozenset({Op.NOT, Op.AND, Op.OR})


class Kind(Enum):
    POINTER = auto()
    INTEGER = auto()
    FLAG = auto()
    DTYPE = auto()
    FLOAT = auto()
    OPTION = auto()
    """Of `tl.dot`, such as its precision, which None leaves to Triton."""


class Content(Enum):
    DATA = auto()
    BITS = auto()
    """Packed integers, which any values suit."""
    FLAGS = auto()
    IDS = auto()
    OFFSETS = auto()
    """Where each sequence starts."""
    LENGTHS = auto()
    PAIRS = auto()
    """A sequence and a tile within it, for each program."""
    COUNTERS = auto()
    SIGNALS = auto()
    """Locks, flags and arrival counts, which have to start at zero."""


def operands(value: Value) -> tuple[Value, ...]:
    """The inputs of integer arithmetic."""
    if value.op is Op.OPAQUE:
        return value.args if value.data in REARRANGING else ()
    return (
        value.args if value.op in _INTEGERS_ONLY or value.op in (Op.ARANGE, Op.AND, Op.OR) else magnitude_inputs(value)
    )


class Uses:
    def __init__(self, kernel: Kernel) -> None:
        self.flow, self.addresses = kernel.flow, kernel.addresses
        self.reads: dict[str, list[Value]] = {}
        self.written: set[str] = set()
        self.signals = {
            name: step.access for step in protocol_steps(kernel) for name in self.addresses.bases(step.access.address)
        }
        for access in self.flow.accesses:
            for name in self.addresses.bases(access.address):
                self.written.update([name] * access.writes)
                if access.kind != "store" and access.result:
                    self.reads.setdefault(name, []).append(access.result)

    @cached_property
    def _counting(self) -> set[Value]:
        """Indices, loop bounds, and whatever they are compared with."""
        found = set(ancestors([*self.addresses.indices, *(v for v in self.flow.values if v.op in _COUNTS)], operands))
        for value in self.flow.values:
            if value.op is Op.COMPARE:
                sides = ancestors(value.args, operands)
                if any(v in found and v.op in _COUNTS | {Op.LOAD} for v in sides):
                    found.update(sides)
        return found

    @cached_property
    def _tests(self) -> set[Value]:
        tests = {test for value in self.flow.values for test, _ in value.guard}
        tests |= {value.args[0] for value in self.flow.values if value.op in (Op.MERGE, Op.WHERE)}
        tests |= {access.mask for access in self.flow.accesses if access.mask}
        return set(ancestors(tests, lambda v: v.args if v.op in _LOGIC or v.op is Op.SAME else ()))

    def _copies(self, value: Value, casts: bool = False) -> list[Value]:
        def copies(source: Value) -> list[Value]:
            users = self.flow.users[source]
            converting = (Op.CAST, Op.OPAQUE) if casts else ()
            return [u for u in users if source in (operands(u) if u.op in converting else arms(u))]

        return ancestors([value], copies)

    def users(self, value: Value, casts: bool = False) -> list[Value]:
        """What is computed from `value` under any of its names."""
        copies = self._copies(value, casts)
        return [user for copy in copies for user in self.flow.users[copy] if user not in copies]

    def kind(self, name: str) -> Kind:
        parameter = self.flow.parameters[name]
        if parameter in self.addresses.pointers:
            return Kind.POINTER
        users = self.users(parameter)
        is_declared = self.flow.kernel.annotation(name) == "int"
        if is_declared or parameter in self._counting or any(user.op in _INTEGERS_ONLY for user in users):
            return Kind.INTEGER
        if parameter in self._tests:
            return Kind.FLAG
        if "dtype" in name.lower() or any(u.op is Op.CAST and u.args[1].origin is parameter for u in users):
            return Kind.DTYPE
        if users and all(user.op is Op.OPAQUE and user.data == "dot" for user in users):
            return Kind.OPTION
        if seeds.is_fraction(name):
            return Kind.FLOAT
        compared = any(isinstance(arg.origin.data, int) for u in users if u.op is Op.COMPARE for arg in u.args)
        sized = names.size_role(name) or names.is_stride(name) or "seed" in name.lower() or len(name) == 1
        shapes = any(user.op is Op.TUPLE for user in users)
        return Kind.INTEGER if sized or shapes or (compared and parameter.constexpr) or not users else Kind.FLOAT

    def strides(self, launch: Launch) -> list[str]:
        """The stride parameters, innermost first: by the tensor's axes, or else as listed, outer ones first."""
        ranked: dict[str, tuple[int, int]] = {}
        first_seen: dict[object, int] = {}
        for position, (name, parameter) in enumerate(self.flow.parameters.items()):
            argument = launch.arguments[name]
            if parameter not in self.addresses.offsets:
                continue
            if source := stride_source(argument):
                shape = source.args[0].data.shape
                axis = _MAX_RANK if source.data == shape.unit_axis else source.data % (shape.rank or _MAX_RANK)
                ranked[name] = (first_seen.setdefault(shape, position), axis)
            elif argument.op is Op.SYMBOL and not argument.data.axis_of and self._reads_as_stride(parameter):
                if any(names.size_role(alias) and not names.is_stride(alias) for alias in argument.data.names):
                    continue  # The host passes a size, such as `n_cols`, which says more than the kernel can.
                ranked[name] = (position, 0)
        return sorted(ranked, key=ranked.__getitem__, reverse=True)

    def _reads_as_stride(self, parameter: Value) -> bool:
        if names.abbreviates_stride(parameter.data):
            aliases = self.flow.aliases(parameter, (Op.SAME, Op.CAST))
            return all(user.op is Op.MUL or user in aliases for alias in aliases for user in self.flow.users[alias])
        return names.is_stride(parameter.data)

    def modes(self, name: str) -> list[Scalar]:
        """The constants that a parameter selects between."""
        users = self.users(self.flow.parameters[name])
        found = list(dict.fromkeys(constant for user in users for constant in _equated(user)))
        return found if len(found) > 1 or all(map(_equated, users)) else []

    def sentinels(self, test: Value) -> list[tuple[str, Scalar]]:
        """Each index tensor and special entry, such as -1 for padding, that a condition looks for."""
        compared = [value for value in ancestors([test], before_loads) if _equated(value)]
        return [
            (name, _equated(value)[0])
            for value in compared
            for name, reads in self.reads.items()
            if any(loaded(side) in reads for side in value.args)
        ]

    def gives_lengths(self, name: str) -> bool:
        """Whether the kernel subtracts two entries of a table."""
        differences = (value for value in self.flow.values if value.op is Op.SUB)
        return any(all(loaded(arg) in self.reads.get(name, ()) for arg in value.args) for value in differences)

    def needs_float32(self, name: str) -> bool:
        """Triton's math functions refuse 16-bit floats."""
        plain = (Op.SAME, Op.ADD, Op.SUB, Op.MUL, Op.WHERE, Op.MERGE, Op.SUM, Op.MIN, Op.MAX)
        reached = ancestors(self.reads.get(name, ()), lambda v: [u for u in self.flow.users[v] if u.op in plain])
        users = (user for value in reached for user in self.flow.users[value] if not _mixed(value))
        return any(user.op is Op.OPAQUE and user.data in FLOAT_MATH for user in users)

    def content(self, name: str) -> Content:
        reads = self.reads.get(name, [])
        if name in self.signals:
            return Content.SIGNALS
        if not any(read in self._counting for read in reads):
            users = [user for read in reads for user in self.users(read, casts=True)]
            if any(user.op in _INTEGERS_ONLY or (user.op is Op.AND and user not in self._tests) for user in users):
                return Content.BITS
            equated = any(isinstance(constant, int) for user in users for constant in _equated(user))
            tested = equated or any(read in self._tests for read in reads)
            return Content.FLAGS if tested else Content.BITS if names.is_index_tensor(name) else Content.DATA
        if seeds.holds_offsets(name) or self.gives_lengths(name):
            return Content.OFFSETS
        if any(read.data.writes for read in reads):
            return Content.COUNTERS
        if len(reads) > 1 and all(map(_steps_by_two, reads)):
            return Content.PAIRS
        return Content.LENGTHS if seeds.holds_lengths(name) or self._only_limits(reads) else Content.IDS

    def _only_limits(self, reads: list[Value]) -> bool:
        offsets = [offset for _, offset in self.addresses.additions()]
        offsets += [value for value in self.flow.values if value.op is Op.BLOCK_INDEX]
        direct = set(ancestors(offsets, lambda v: () if v.op in (Op.COUNTER, Op.MIN) else magnitude_inputs(v)))
        return direct.isdisjoint(reads) and not any(user.op is Op.MOD for read in reads for user in self.users(read))

    def id_role(self, name: str) -> Role:
        called = [name, *(copy.name for read in self.reads[name] for copy in self._copies(read, casts=True))]
        return next(filter(None, map(names.loaded_role, called)), Role.ROWS)

    def limits_of(self, name: str) -> set[str]:
        """The parameters that the indices in a tensor are tested to be below."""
        tests = [user for read in self.reads[name] for user in self.users(read, casts=True) if user.op is Op.COMPARE]
        facts = [fact for test in tests for holds in (True, False) for fact in comparisons(test, holds)]
        return {large.data for _, large, strictly in facts if strictly and large.op is Op.PARAM and not large.constexpr}


def loaded(value: Value) -> Value:
    """The value behind names and casts."""
    value = value.origin
    return loaded(value.args[0]) if value.op is Op.CAST else value


def _equated(value: Value) -> list[Scalar]:
    """The constant in `x == constant` or `x != constant`."""
    equality = value.op is Op.COMPARE and value.data in (operator.eq, operator.ne)
    return [arg.origin.data for arg in value.args if arg.origin.op is Op.CONST] if equality else []


def _mixed(value: Value) -> bool:
    """Whether a 32-bit float is already among the operands."""
    return any(arg.origin.op is Op.OPAQUE and arg.origin.data == "float" for arg in value.args)


def _steps_by_two(read: Value) -> bool:
    terms = ancestors(read.args[:1], lambda v: v.args if v.op in (Op.ADD, Op.SAME) else ())
    return any(term.op is Op.MUL and any(arg.number == 2 for arg in term.args) for term in terms)
