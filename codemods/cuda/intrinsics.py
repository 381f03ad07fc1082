"""What the functions and instructions of CUDA and HIP do."""

import re
from collections.abc import Sequence

from codemods.core.ordering import Scope
from codemods.cuda.defaults import settled
from codemods.cuda.syntax import Syntax
from codemods.cuda.values import PASSING, Effect, Op, Order, Value, ancestors

ATOMIC = re.compile(
    r"(?:unsafeA|safeA|a)tomic(?:Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(?:NoRet)?(?:_block|_system)?"
    r"|__(?:hip_|nv_|scoped_|opencl_)?atomic_(?:fetch_\w+|\w+_fetch|exchange\w*|compare_exchange\w*|load\w*|store\w*|add)"
)
ATOMIC_METHOD = re.compile(r"fetch_\w+|exchange|compare_exchange_\w+|load|store|wait")
ATOMIC_TYPE = re.compile(r"(?:::)?cuda::(?:std::)?atomic<.*>")
HOST_ALLOCATORS = r"(?:cuda|hip)(?:HostAlloc|HostMalloc|MallocHost|HostGetDevicePointer|MallocManaged)"
ALLOCATORS = re.compile(rf"(?:cuda|hip)Malloc(?:Async)?|{HOST_ALLOCATORS}")
LOADS = re.compile(r"__ld(?:g|cg|ca|cs|lu|cv)|__builtin_nontemporal_load")
STORES = re.compile(r"__st(?:wb|cg|cs|wt)")
UNCACHED = frozenset({"__ldcv", "__stwt"})
"""These go to memory each time, as volatile accesses do."""
CASTS = frozenset({"static_cast", "reinterpret_cast", "const_cast", "narrow_cast"})
SHUFFLES = re.compile(r"__shfl\w*")
ASSERTIONS = re.compile(r"ASSERT|CHECK|^assert$")
EXITS = re.compile(r"ABORT|^abort$|^exit$|THROW|^__trap$")
# These take any integer, or convert it in a way that does not depend on its width.
WIDTH_BLIND = re.compile(
    r"__shfl\w*|__builtin_(?:expect|assume)|curand\w*|hiprand\w*|[a-z0-9_]+f|pow|sqrt|log2?|exp|ceil|floor|abs"
    r"|__(?:u?int|float)2\w+|make_(?:coord|shape|stride)|\w*(?:ASSERT|CHECK|UNUSED|LOG)\w*|assert|empty|zeros"
)
_MATH = (
    r"a?(?:sin|cos|tan)h?|atan2|sincos(?:pi)?|(?:sin|cos)pi|exp(?:2|10|m1)?|log(?:2|10|1p|b)?|pow|r?sqrt|r?cbrt|r?hypot"
    r"|erf(?:c|cx|inv|cinv)?|[lt]gamma|normcdf(?:inv)?|ceil|floor|trunc|l{0,2}round|l{0,2}rint|nearbyint|fabs|fmod|fma"
    r"|fmin|fmax|fdim|fdivide|remainder|copysign|frexp|ldexp|modf|scalbn|nan|nextafter|saturate|rcp"
)
_FORMAT = r"(?:u?(?:int|short|ll|char|longlong)|float|double|half|bfloat16|low|high)s?"
PURE = re.compile(
    rf"(?:__|__builtin_|h2?)?(?:(?:{_MATH})f?|is(?:nan|inf|finite))|(?:u|ll|ull)?(?:min|max)|l{{0,2}}abs|clamp|signbit"
    rf"|__(?:{_FORMAT}|halves)2?(?:2|_as_){_FORMAT}2?(?:_r[nzud])?|__(?:nv|hip)_cvt_\w+|__(?:double2(?:hi|lo)int|hiloint2double)"
    rf"|make_(?:{_FORMAT}[1-4]|cu\w*Complex)|cuC(?:real|imag|add|sub|mul|div|abs|fma)f?|cuConjf?"
    r"|__[fd](?:add|sub|mul|div|rcp|r?sqrt|maf?)_r[nzud]|__fma_r[nzud]"
    r"|__hb?(?:add|sub|mul|2?div|fma|neg|abs|min|max|eq|ne|[lg][te]|isnan|isinf)u?2?(?:_sat|_relu|_rn|_nan)?"
    r"|__(?:popc|clz|ffs|brev)(?:ll)?|__u?(?:mul(?:24|hi|64hi)|sad|r?hadd)|__byte_perm|__funnelshift_[lr]c?|__dp[24]a\w*"
    r"|__v(?:abs|add|avg|cmp|hadd|max|min|neg|sad|set|sub)[a-z]*[24]"
)
"""The toolkits' arithmetic, whose results depend on its arguments alone."""
BY_VALUE = re.compile(rf"{PURE.pattern}|{WIDTH_BLIND.pattern}|__builtin_\w+|memcpy|memset")
"""These take no reference, so only a pointer lets them change an argument."""
# The dispatch packet, the hidden arguments and the hardware's registers hold the grid too.
_READS_GRID = r"group_id|groups|grid|global_(?:size|id)|tgid|cta|cluster|dispatch|implicitarg|kernarg|queue|getreg|sreg"
_UPSETS_LOOP = r"endpgm|exit|sendmsg|gws|ordered|s_barrier_|alloca|jmp|call|invoke"
GRID_FREE = re.compile(
    rf"{PURE.pattern}|__(?:shfl|ballot|any|all|match|reduce|syncthreads|threadfence)(?:_\w+)?|__syncwarp|__activemask|__lane_id"
    r"|__pipeline_\w+|__cvta_\w+|__nanosleep|__trap|__brkpt|clock(?:64)?|memcpy|memset|printf|puts"
    r"|assert|static_assert|abort"
    rf"|__builtin_(?!\w*(?:{_READS_GRID}|{_UPSETS_LOOP}))\w+|cudaGridDependencySynchronize"
    r"|(?:cu|hip)rand(?:4|_init|_(?:uniform|normal|log_normal|poisson)\w*)?|alignof|forward|move|swap|bit_cast"
    r"|(?:min|max)_element|gpuAtomic(?:Add|Mul|Min|Max)(?:NoReturn)?"
    r"|(?:load|store)_matrix_sync|fill_fragment|mma_sync|atomic_thread_fence"
    r"|this_thread_block|tiled_partition|coalesced_threads|sync|reduce|plus|less|greater|lowest|infinity|epsilon"
)
"""The toolkits' functions that never look at the block's index or the grid's size."""
LIBRARY_SCOPE = re.compile(r"(?:(?:std|cuda|nvcuda|wmma|rocwmma|cg|cooperative_groups|numeric_limits)(?:::|$))*")
GRID_FREE_TYPES = re.compile(
    r"(?:(?:cg|cooperative_groups)::)?"
    r"(?:(?:this_)?thread_block|(?:thread_block_tile|tiled_partition)<.*>|coalesced_(?:group|threads))"
    r"|(?:typename)?(?:hip)?cub::(?:(?:Block|Warp)\w+<.*|Sum|Max|Min)|cuda::(?:std::)?atomic(?:_ref)?<.*>"
    r"|(?:nvcuda::)?(?:roc)?wmma::fragment<.*>|(?:cu|hip)randState\w*|cu\w*Complex|u?(?:int|float|char|short|long)[1-4]"
    r"|_*(?:nv|hip)_(?:fp8\w*|bfloat162?)|(?:at|torch)::PackedTensorAccessor(?:32|64)?<.*>"
    r"|(?:c10|thrust|(?:cuda::)?std)::complex<.*>|std::initializer_list<.*>"
    r"|_Float(?:16|32|64)|__fp16|__bf16|__u?int128(?:_t)?|__(?:half|(?:nv|hip)_bfloat16)2?_raw|(?:cute::)?Int<.*>"
)
_ARITHMETIC = (
    (Op.MIN, re.compile(r"(?:u|ll|ull)?min|MIN")),
    (Op.MAX, re.compile(r"(?:u|ll|ull)?max|MAX")),
    (Op.CDIV, re.compile(r"(?i)ceil_?div|cdiv|div_?(?:ceil|up|round_up)")),
)
POWER_OF_TWO = re.compile(r"(?i)next_?pow(?:er)?_?(?:of)?_?(?:2|two)")
_SYNCHRONISING = (
    (Effect.FENCE, re.compile(r"__threadfence\w*|\w*thread_fence|__builtin_amdgcn_(?:fence|s_waitcnt)")),
    (Effect.BARRIER, re.compile(r"__syncthreads\w*|__builtin_amdgcn_s_barrier|__barrier_sync\w*|sync|Sum|Reduce")),
    (Effect.WARP, re.compile(r"__(?:shfl|syncwarp|ballot|any|all|match|reduce)\w*|shfl\w*|reduce|mma_sync")),
)
_INSTRUCTION = re.compile(
    r"\b(?:ld|st|atom|red|fence|membar|bar|barrier|shfl|mma|vote|multimem|cp\.async)(?:\.[\w:]+)+"
    r"|\bs_waitcnt\w*|\bs_wait_storecnt\b|\bs_barrier"
)
_ACCESSES = {"ld": Effect.LOAD, "st": Effect.STORE, "atom": Effect.ATOMIC, "red": Effect.ATOMIC, "cp": Effect.LOAD}
_OTHERS = dict.fromkeys(("fence", "membar", "s_waitcnt", "s_waitcnt_vscnt", "s_wait_storecnt"), Effect.FENCE)
_OTHERS |= dict.fromkeys(("bar", "barrier", "s_barrier"), Effect.BARRIER)
_OTHERS |= dict.fromkeys(("shfl", "mma", "vote"), Effect.WARP)
ORDER = re.compile(r"(?:\w*::)*memory_order(?:_|::)\w+|__(?:NV_)?ATOMIC_\w+")
_SCOPE = re.compile(r'(?:\w*::)*(?:thread|memory)_scope_(\w+)|__(?:HIP_MEMORY|MEMORY|NV_THREAD)_SCOPE_(\w+)|"([\w-]*)"')
_SCOPE_WORDS = {
    Scope.WARP: ("thread", "singlethread", "single", "wavefront", "wvfrnt", "work_item", "sub_group"),
    Scope.BLOCK: ("block", "cta", "workgroup", "wrkgrp", "work_group"),
    Scope.CLUSTER: ("cluster", "clustr"),
    Scope.DEVICE: ("device", "gpu", "gl", "agent"),
    Scope.SYSTEM: ("system", "sys", "all_svm_devices", "all_devices", ""),
}
_SCOPES = {word: scope for scope, words in _SCOPE_WORDS.items() for word in words}
_TAKES_A_SCOPE = re.compile(r"__(?:hip|nv|scoped|opencl)_atomic_\w+")


def arithmetic(name: str) -> Op | None:
    return next((op for op, pattern in _ARITHMETIC if pattern.fullmatch(name)), None)


def synchronising(name: str) -> Effect | None:
    return next((effect for effect, pattern in _SYNCHRONISING if pattern.fullmatch(name)), None)


def _scope_among(words: Sequence[str]) -> Scope:
    return next((_SCOPES[word] for word in words if word in _SCOPES), Scope.DEVICE)


def _named_scope(constant: str) -> Scope | None:
    match = _SCOPE.fullmatch(constant)
    return _SCOPES.get("".join(match.groups("")).lower().removesuffix("one-as").rstrip("-")) if match else None


def _constants(argument: Value, pattern: re.Pattern[str]) -> list[str]:
    """The library's constants that an argument may be, through names, parameters and `?:`."""

    def spelled(value: Value) -> str:
        return value.syntax.compact if value.syntax and pattern.fullmatch(value.syntax.compact) else ""

    def choices(value: Value) -> Sequence[Value]:
        if spelled(value):
            return ()
        if value.op is not Op.MERGE:
            return value.args[:1] if value.op in PASSING else ()
        taken = settled(value.data) if value.data else None
        return value.args if taken is None else [value.args[0 if taken else 1]]

    return list(filter(None, map(spelled, ancestors([argument], choices))))


def _scope_of(argument: Value, spelled: Syntax) -> Scope | None:
    """The narrowest that it may be."""
    return min(filter(None, map(_named_scope, [spelled.compact, *_constants(argument, _SCOPE)])), default=None)


def _call_scope(name: str, arguments: Sequence[tuple[Value, Syntax]], owner: str | None) -> Scope:
    if owner is not None:
        given = re.search(r",([\w:]+)>$", owner)
        return _named_scope(given[1]) or Scope.DEVICE if given else Scope.SYSTEM
    if name.endswith(("thread_fence", "amdgcn_fence")):
        # A fence whose scope cannot be read is not relied on.
        return _scope_of(*arguments[1]) or Scope.WARP if len(arguments) > 1 else Scope.SYSTEM
    if _TAKES_A_SCOPE.fullmatch(name) and arguments:
        return _scope_of(*arguments[-1]) or (Scope.SYSTEM if name.startswith("__nv") else Scope.DEVICE)
    return Scope.SYSTEM if name.startswith("__atomic") else _scope_among(name.split("_")[-1:])


def call_order(name: str, call: Syntax, values: Sequence[Value], owner: str | None = None) -> Order:
    """`owner` is the type of the `atomic` or `atomic_ref` whose method this is. Its defaults are the strongest."""
    arguments = list(zip(values, call["arguments"].children, strict=False))
    scope = _call_scope(name, arguments, owner)
    if owner is None and name[0] != "_" and ATOMIC.fullmatch(name):
        return Order(scope=scope)
    for value, spelled in arguments:
        written = [spelled.text] if re.search(r"memory_order|_ATOMIC_", spelled.text) else []
        if words := " ".join(_constants(value, ORDER) or written).lower():
            acquires = not re.search("relaxed|release", words)
            releases = not re.search("relaxed|acquire|consume", words)
            return Order(acquires, releases, scope, spelled, blocks=name == "wait")
    return Order(True, True, scope, blocks=name == "wait")


def assembly_text(code: Syntax) -> str:
    return "".join(re.findall(r'"((?:\\.|[^"\\])*)"', code.text)).replace("\\n", " ").replace("\\t", " ")


def instructions(code: Syntax) -> list[tuple[Effect, Order | None, int | None]]:
    """Each instruction of inline assembly that matters, with the number of the operand that is its address."""
    text = assembly_text(code)
    found: list[tuple[Effect, Order | None, int | None]] = []
    for match in _INSTRUCTION.finditer(text):
        head, *parts = match[0].removeprefix("multimem.").replace("ld_reduce", "ld").split(".")
        both = head == "membar" or head.startswith("s_") or bool({"acq_rel", "sc"} & {*parts})
        both |= head == "fence" and not {"acquire", "release"} & {*parts}
        acquires = "acquire" in parts or (both and head != "s_wait_storecnt")
        order = Order(acquires, both or "release" in parts, _scope_among(parts), code)
        if head in _OTHERS and "proxy" not in parts:
            found.append((Effect.WARP if "warp" in parts else _OTHERS[head], order, None))
        elif head in _ACCESSES and (operands := re.findall(r"\[\s*%(\d+)", text[match.end() :].partition(";")[0])):
            watched = head in ("atom", "red") or bool({"volatile", "relaxed", "acquire", "release"} & {*parts})
            local = head != "cp" and any(part.startswith("shared") for part in parts)
            found += [] if local else [(_ACCESSES[head], order if watched else None, int(operands[-1]))]
    return found
