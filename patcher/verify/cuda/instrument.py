"""Rewriting PTX so that a few blocks can stand in for a huge launch, and a few megabytes for buffers of any size.

A folded kernel is given fake pointers. Each access through one goes to `arena + buffer * PERIOD + offset % PERIOD`,
and widens that buffer's row of marks. An address too wild to belong to any buffer goes to a spare one, after the last.
"""

import re
import struct
from collections.abc import Iterator, Sequence

from patcher.verify.cuda.jobs import PERIOD, Line, Triple
from patcher.verify.cuda.ptx import Function, Statement, normalized, parse

CONTROL = "kpatch_control"
"""The variable that `control` fills."""
CHUNK = 2**16
"""Marks count in these, so that few threads need an atomic."""
OVERRUN = 2**18
"""How far a bulk copy can reach past the address that is folded and marked."""
UNMARKED = (2**62, 0, 0, 0)
"""A row of marks, in 64-bit integers: the lowest chunk, the highest, whether any was written, and padding."""

_CONTROL = struct.Struct("3I3I3QI")
_ARENA, _MARKS, _LINES, _SPARE = (f"{CONTROL}+{offset}" for offset in (24, 32, 40, 48))
_SPAN_BITS = 52
# Real addresses have no bit this high.
_TAG_BIT = 62
_FIRST_SPAN = 3 << (_TAG_BIT - 1 - _SPAN_BITS)
_MIDDLE = (1 << _SPAN_BITS - 1) // PERIOD * PERIOD
_ALIGNMENT = PERIOD & -PERIOD

_REGISTERS = ".reg .pred %kp_p<4>; .reg .b32 %kp_r<3>; .reg .b64 %kp_address, %kp_row, %kp_offset, %kp_d<4>;"
_BLOCK = re.compile(r"%(n?ctaid)\.([xyz])\b")
_ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*([^\],]+))?\]")
_SPACES = ("global", "shared", "local", "const", "param")
_READS = ("ld", "ldu", "prefetch", "prefetchu", "applypriority", "discard")


def pointer(buffer: int) -> int:
    return ((_FIRST_SPAN + buffer) << _SPAN_BITS) + _MIDDLE


def offset_of(chunk: int) -> int:
    """How many bytes from its buffer's pointer a marked chunk starts."""
    return chunk * CHUNK - _MIDDLE


def control(first: Triple, grid: Triple, arena: int = 0, marks: int = 0, lines: int = 0, buffers: int = 0) -> bytes:
    """`lines` is the address of a 32-bit flag for each watched line. Only `fold` needs more than the window."""
    return _CONTROL.pack(*first, *grid, arena, marks, lines, buffers)


def window(ptx: str) -> str:
    """Blocks add `first` to their index, and see the true `grid`."""
    return _rewrite(ptx, False, ())


def fold(ptx: str, lines: Sequence[Line] = ()) -> str:
    """As `window`. It also folds and marks accesses, and flags those of the lines that run."""
    return _rewrite(ptx, True, [(normalized(path), number) for path, number in lines])


def narrows_block_index(ptx: str) -> bool:
    """NVVM knows that y and z stay below 65,536, and may use 16 bits for them. No window can then go further."""
    for function in parse(ptx).functions.values():
        derived = {"%ctaid.y", "%ctaid.z"}
        for statement in function.statements():
            target, *sources = re.findall(r"%[\w.]+", statement.operands) or [""]
            if derived.intersection(sources) and statement.opcode[0] not in ("ld", "st", "atom", "red", "setp"):
                if {"u16", "s16"}.intersection(statement.opcode):
                    return True
                derived.add(target)
    return False


def _rewrite(ptx: str, folds: bool, lines: Sequence[Line]) -> str:
    pieces, done = [], 0
    for function in parse(ptx).functions.values():
        pieces += [ptx[done : function.opening], _bound(function), "\n", "\n".join(_body(function, folds, lines))]
        done = function.end
    declaration = f"\n.visible .const .align 8 .b8 {CONTROL}[{_CONTROL.size}];"
    return re.sub(r"\n\.address_size 64", rf"\g<0>{declaration}", "".join(pieces) + ptx[done:], count=1)


def _bound(function: Function) -> str:
    """The added code needs registers. Without a bound, a large block might no longer fit."""
    bounded = re.search(r"\.(maxntid|reqntid|maxnreg)\b", function.header)
    return "\n.maxntid 1024, 1, 1" if function.is_entry and not bounded else ""


def _body(function: Function, folds: bool, watched: Sequence[Line]) -> Iterator[str]:
    opening, *statements = function.statements()
    declared = {name for s in statements if s.text.startswith(".reg") for name in re.findall(r"[\w$]+", s.text)}
    yield from (opening.text, _REGISTERS)
    for kind, axis in sorted(set(_BLOCK.findall(function.body))):
        name, field = f"%kp_{kind}_{axis}", 4 * "xyz".index(axis) + 12 * (kind == "nctaid")
        yield f".reg .b32 {name}; ld.const.u32 {name}, [{CONTROL}+{field}];"
        if kind == "ctaid":
            yield f"mov.u32 %kp_r0, %ctaid.{axis}; add.u32 {name}, {name}, %kp_r0;"
    flagged = frozenset[Line]()
    for statement in statements:
        if statement.text.endswith(":"):
            flagged = frozenset()
        elif statement.opcode and (fresh := statement.lines - flagged):
            yield from (_flag(index) for index, line in enumerate(watched) if line in fresh)
            flagged |= fresh
        text = _folded(statement, declared) if folds and statement.opcode else statement.text
        yield _BLOCK.sub(r"%kp_\1_\2", text)


def _flag(index: int) -> str:
    return f"""ld.const.u64 %kp_d0, [{_LINES}];
        ld.global.u32 %kp_r0, [%kp_d0+{4 * index}];
        setp.eq.u32 %kp_p0, %kp_r0, 0;
        @%kp_p0 st.global.u32 [%kp_d0+{4 * index}], 1;"""


def _global_operand(opcode: tuple[str, ...]) -> tuple[int, bool] | None:
    """Which of an instruction's addresses may be global, and whether it is written."""
    spaces = [space for part in opcode if (space := part.partition("::")[0]) in _SPACES]
    if opcode[0] == "cp" and "global" in spaces and "tensor" not in opcode:
        return spaces.index("global"), spaces[0] == "global" and "prefetch" not in opcode
    if spaces not in ([], ["global"]):
        return None
    if opcode[0] in _READS or opcode[:2] == ("wmma", "load"):
        return 0, False
    return (0, True) if opcode[0] in ("st", "atom", "red") or opcode[:2] == ("wmma", "store") else None


def _folded(statement: Statement, declared: set[str]) -> str:
    operand, addresses = _global_operand(statement.opcode), list(_ADDRESS.finditer(statement.text))
    if operand is None or operand[0] >= len(addresses):
        return statement.text
    address, written = addresses[operand[0]], operand[1]
    base = address[1]
    if not (base.startswith("%") or base in declared or base.rstrip("0123456789") in declared):
        return statement.text
    before, after = statement.text[: address.start()], statement.text[address.end() :]
    code = [_locate(base, address[2] or "0", statement.guard), _mark("%kp_offset", written), _WRAP]
    if statement.opcode[0] == "wmma" and (stride := re.search(r",\s*([%\w$]+)\s*;", after)):
        code.append(_tile(statement.opcode, stride[1]))
        after = after[: stride.start()] + ", %kp_r2;"
    return "\n".join([*code, _PLACE, f"{before}[%kp_address]{after}"])


def _locate(base: str, displacement: str, guard: str | None) -> str:
    """Sets p0 if the access is made through a fake pointer, and r0 to the buffer. No branch is added."""
    return f"""add.s64 %kp_address, {base}, {displacement};
        shr.u64 %kp_d0, %kp_address, {_SPAN_BITS};
        cvt.u32.u64 %kp_r0, %kp_d0;
        shr.u32 %kp_r1, %kp_r0, {_TAG_BIT - _SPAN_BITS};
        setp.eq{".and" if guard else ""}.u32 %kp_p0, %kp_r1, 1{f", {guard}" if guard else ""};
        sub.u32 %kp_r0, %kp_r0, {_FIRST_SPAN};
        ld.const.u32 %kp_r1, [{_SPARE}];
        min.u32 %kp_r0, %kp_r0, %kp_r1;
        ld.const.u64 %kp_row, [{_MARKS}];
        mad.wide.u32 %kp_row, %kp_r0, {8 * len(UNMARKED)}, %kp_row;
        and.b64 %kp_offset, %kp_address, {2**_SPAN_BITS - 1};"""


def _mark(offset: str, written: bool) -> str:
    """A stale row from the cache costs only an atomic that was not needed."""
    extent = f"""shr.u64 %kp_d0, {offset}, {CHUNK.bit_length() - 1};
        ld.global.v2.u64 {{%kp_d1, %kp_d2}}, [%kp_row];
        setp.lt.and.u64 %kp_p1, %kp_d0, %kp_d1, %kp_p0;
        setp.gt.and.u64 %kp_p2, %kp_d0, %kp_d2, %kp_p0;
        @%kp_p1 red.global.min.u64 [%kp_row], %kp_d0;
        @%kp_p2 red.global.max.u64 [%kp_row+8], %kp_d0;"""
    flag = """
        ld.global.u32 %kp_r1, [%kp_row+16];
        setp.eq.and.u32 %kp_p1, %kp_r1, 0, %kp_p0;
        @%kp_p1 st.global.u32 [%kp_row+16], 1;"""
    return extent + flag * written


# r1 = offset % PERIOD, without a 64-bit division.
_WRAP = f"""shr.u64 %kp_d0, %kp_offset, {_ALIGNMENT.bit_length() - 1};
        cvt.u32.u64 %kp_r1, %kp_d0;
        rem.u32 %kp_r1, %kp_r1, {PERIOD // _ALIGNMENT};
        cvt.u32.u64 %kp_r2, %kp_offset;
        and.b32 %kp_r2, %kp_r2, {_ALIGNMENT - 1};
        mad.lo.u32 %kp_r1, %kp_r1, {_ALIGNMENT}, %kp_r2;"""
_PLACE = f"""ld.const.u64 %kp_d0, [{_ARENA}];
        mad.wide.u32 %kp_d0, %kp_r0, {PERIOD}, %kp_d0;
        cvt.u64.u32 %kp_d1, %kp_r1;
        @%kp_p0 add.s64 %kp_address, %kp_d0, %kp_d1;"""


def _tile(opcode: tuple[str, ...], stride: str) -> str:
    """The hardware finds a tile's rows, so the stride is folded into r2. It is 0 if a row would leave the buffer."""
    width = max(int(re.sub(r"\D", "", opcode[-1])) // 8, 1)
    shape = next(found for part in opcode if (found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", part)))
    last = (min(max(map(int, shape.groups())), 32) - 1) * width
    return f"""mov.u32 %kp_r2, {stride};
        mad.wide.u32 %kp_d3, %kp_r2, {last}, %kp_offset;
        {_mark("%kp_d3", False)}
        @%kp_p0 rem.u32 %kp_r2, %kp_r2, {PERIOD // width};
        cvt.u64.u32 %kp_d3, %kp_r1;
        mad.wide.u32 %kp_d3, %kp_r2, {last}, %kp_d3;
        setp.ge.and.u64 %kp_p3, %kp_d3, {PERIOD}, %kp_p0;
        @%kp_p3 mov.u32 %kp_r2, 0;"""
