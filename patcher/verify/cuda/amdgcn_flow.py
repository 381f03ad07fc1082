"""What AMD's assembly for gfx90a and gfx1030 means to the memory model, and which instruction can run after which.

An access names no order there. A release is a wait for earlier writes, and an acquire drops the caches.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from codemods.core.ordering import Scope
from patcher.verify.cuda.flow import END, LANE, START, THREAD, Barrier, Flow, Instruction
from patcher.verify.cuda.jobs import Line
from patcher.verify.cuda.ptx import Module

_FUNCTION = re.compile(r"^\.Lfunc_begin\d+:.*?^\.Lfunc_end\d+:", re.MULTILINE | re.DOTALL)
_ATTRIBUTE = re.compile(r"\.\w+\s+(\.?\w+)\S*\s*; DW_AT_(\w+)")
_RANGES = re.compile(r"^(\.Ldebug_ranges\d+):((?:\s+\.quad.*)+)", re.MULTILINE)
_OPERAND = re.compile(r"\b([vsa])\[(\d+):(\d+)\]|\b(vcc|exec|[vsa]\d+)|(-?\b(?:0x[\da-f]+|\d+))\b")
_ACCESS = re.compile(r"(?:global|flat|buffer)_(load|store|atomic)")
_NO_RESULT = re.compile(r"s_(?:cmp|bitcmp|c?branch|waitcnt)|v_cmpx|\w+_(?:store|write)")
_TWO_RESULTS = re.compile(r"v_\w+_co_|v_mad_[ui]64|v_div_scale")
_ADDS = re.compile(r"[vs]_(?:pk_)?(?:add|sub|mov|cndmask|cselect|readfirstlane)|\w+_load")
# The compiler pairs `buffer_wbl2` with a wait, and `buffer_gl1_inv` and `buffer_invl2` with the nearer cache's.
_FENCES = {
    "buffer_wbl2": Instruction(releases=True, scope=Scope.SYSTEM),
    "buffer_invl2": Instruction(acquires=True, scope=Scope.SYSTEM),
    "buffer_wbinvl1_vol": Instruction(acquires=True),
    "buffer_wbinvl1": Instruction(acquires=True),
    "buffer_gl1_inv": Instruction(acquires=True),
    "s_barrier": Instruction(barrier=Barrier.BLOCK),
    # Calls are not followed.
    "s_swappc_b64": Instruction(releases=True, acquires=True, scope=Scope.SYSTEM, barrier=Barrier.BLOCK),
}
_ENTRY = Instruction(results=frozenset({"v0", "v1", "v2"}), inputs=frozenset({THREAD}))

_Row = tuple[str, frozenset[Line]]
_Calls = Mapping[str, Sequence[_Row]]


def flows(assembly: str, lines: Collection[Line]) -> Iterator[Flow]:
    """One for each kernel with code on any of the lines."""
    module = Module(assembly)
    calls = _inlined_calls(module)
    # From gfx10, stores have a counter of their own.
    drain = r"s_waitcnt_vscnt null, (?:0x)?0$" if "--gfx10" in assembly else r"s_waitcnt (?:.*vmcnt\(0\)|0$)"
    for body in (body for body in _FUNCTION.findall(assembly) if "s_endpgm" in body):
        listing = list(_settled(_listing(body, module, calls)))
        if any(not own.isdisjoint(lines) for _, own in listing):
            yield _flow(listing, drain, lines)


def _inlined_calls(module: Module) -> _Calls:
    """By the label at which inlined code starts, that at which it ends and the line of its call. `.loc` lacks these."""
    ranges = {name: re.findall(r"\.quad\s+(\.L\w+)", text) for name, text in _RANGES.findall(module.text)}
    calls = defaultdict(list)
    for entry in module.text.split("; Abbrev [")[1:]:
        values = {name: value for value, name in _ATTRIBUTE.findall(entry)}
        if "call_line" in values:
            edges = ranges[values["ranges"]] if "ranges" in values else [values["low_pc"], values["high_pc"]]
            for start, end in zip(edges[::2], edges[1::2], strict=False):
                calls[start].append((end, module.line(values["call_file"], values["call_line"])))
    return calls


def _listing(body: str, module: Module, calls: _Calls) -> Iterator[_Row]:
    """Labels and instructions, with their lines."""
    own, inside = frozenset[Line](), list[_Row]()
    # This comment is all that is left of a barrier in a block of one wave.
    for row in body.replace("; wave barrier", "s_barrier").splitlines():
        text = row.partition(";")[0].strip()
        if text.endswith(":"):
            inside = [call for call in (*inside, *calls.get(text[:-1], ())) if call[0] != text[:-1]]
            yield text, frozenset()
        elif place := re.match(r"\.loc\s+(\d+)\s+(\d+)", text):
            own = module.line(place[1], place[2])
        elif text and not text.startswith("."):
            yield text, own.union(*(lines for _, lines in inside))


def _settled(listing: Iterable[_Row]) -> Iterator[_Row]:
    """Where no threads were just masked off, a test of the mask has one outcome, and the other is no path."""
    is_masked = False
    for text, lines in listing:
        if re.match(r"\.LBB|s_or_b\d+ exec", text):
            is_masked = False
        elif re.match(r"\w+ exec|\w+_saveexec|v_cmpx", text):
            is_masked = True
        if is_masked:
            yield text, lines
        elif not text.startswith("s_cbranch_execz"):
            yield text.replace("s_cbranch_execnz", "s_branch"), lines


def _flow(listing: Sequence[_Row], drain: str, protocol: Collection[Line]) -> Flow:
    instructions = [_ENTRY, Instruction()]
    labels, jumps, links = dict[str, int](), list[tuple[int, str]](), [(START, END + 1)]
    # `__syncthreads_and` and its kin branch around their barrier where the block is one wave.
    holding = {lines for text, lines in listing if text == "s_barrier" and len(lines) > 1}
    for text, lines in listing:
        name, *operands = text.replace(",", " ").split()
        if text.endswith(":"):
            labels[text[:-1]] = len(instructions)
        for meaning in _meanings(text, name, operands, drain):
            # A wave's threads run in step. A relaxed atomic store looks like any other, but for its line.
            barrier = Barrier.BLOCK if lines in holding else max(meaning.barrier, Barrier.WARP)
            strong = meaning.strong or (meaning.writes and not lines.isdisjoint(protocol))
            index = len(instructions)
            instructions.append(replace(meaning, name=name, lines=lines, barrier=barrier, strong=strong))
            if "branch" in name:
                jumps.append((index, operands[0]))
            if name not in ("s_branch", "s_trap"):
                links.append((index, END if name in ("s_endpgm", "s_setpc_b64") else index + 1))
    # The last label leads nowhere.
    return Flow(instructions, [*links[:-1], *((index, labels[label]) for index, label in jumps if label in labels)])


def _names(operands: Sequence[str]) -> list[str]:
    names: list[str] = []
    for bank, first, last, register, number in _OPERAND.findall(" ".join(operands)):
        names += [f"{bank}{n}" for n in range(int(first), int(last) + 1)] if bank else [register or str(int(number, 0))]
    return names


def _meanings(text: str, name: str, operands: Sequence[str], drain: str) -> list[Instruction]:
    if name in _FENCES:
        return [_FENCES[name]]
    if re.match(drain, text):
        return [Instruction(releases=True)]
    if tested := re.match(r"s_cbranch_(scc|vcc|exec)", name):
        return [Instruction(guard=frozenset({tested[1]}))]
    if name.startswith("s_load") and (offset := re.search(r", (0x[\da-f]+)$", text)):
        # One load brings several arguments, which have to be told apart.
        words = (frozenset({f"{operands[1]}+{int(offset[1], 0) + 4 * n}"}) for n in range(16))
        pairs = zip(_names(operands[:1]), words, strict=False)
        return [Instruction(results=frozenset({result}), inputs=word, addends=word) for result, word in pairs]
    return [_operation(name, operands)]


def _operation(name: str, operands: Sequence[str]) -> Instruction:
    kind = access[1] if (access := _ACCESS.match(name)) else None
    is_coherent = "glc" in operands
    has_no_result = _NO_RESULT.match(name) or (kind == "atomic" and not is_coherent)
    count = 0 if has_no_result else 2 if _TWO_RESULTS.match(name) else 1
    results, rest = set(_names(operands[:count])), operands[count:]
    if "saveexec" in name or name.startswith("v_cmpx"):
        results.add("exec")
    if re.match(r"s_(?:cmp|bitcmp|and|or|xor)", name):
        results.add("scc")
    # The mask of the threads that run is that of the enclosing tests, which have branches of their own.
    inputs = set(_names(rest)) - {"exec"}
    if name.startswith("s_cselect"):
        inputs.add("scc")
    if name.startswith("v_mbcnt"):
        inputs.add(LANE)
    address = _names([*rest[:1], *(operand for operand in rest[1:] if operand.startswith(("s[", "offset")))])
    # A carry is no part of a pointer.
    summed = rest[:2] if _TWO_RESULTS.match(name) else rest
    addends = summed if _ADDS.match(name) else rest[-1:] if re.match(r"v_(?:mad|lshl_add)", name) else []
    return Instruction(
        results=frozenset(results),
        inputs=frozenset(inputs),
        addends=frozenset(_names(addends)),
        address=frozenset(address if kind else ()),
        reads=kind == "load" or (kind == "atomic" and is_coherent),
        writes=kind in ("store", "atomic"),
        stashes=name.startswith("ds_write"),
        fetches=name.startswith("ds_read"),
        strong=kind == "atomic" or (kind is not None and is_coherent),
    )
