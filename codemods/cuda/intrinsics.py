"""What the functions and instructions of CUDA and HIP do."""

import re
from collections.abc import Sequence

from codemods.cuda.syntax import Syntax
from codemods.cuda.values import Effect, Op, Order

ATOMIC = re.compile(
    r"(?:unsafeA|safeA|a)tomic(?:Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(?:NoRet)?(?:_block|_system)?"
    r"|__(?:hip_|nv_|scoped_|opencl_)?atomic_(?:fetch_\w+|\w+_fetch|exchange\w*|compare_exchange\w*|load\w*|store\w*|add)"
)
ATOMIC_METHOD = re.compile(r"fetch_\w+|exchange|compare_exchange_\w+|load|store")
LOADS = re.compile(r"__ld(?:g|cg|ca|cs|lu|cv)|__builtin_nontemporal_load")
STORES = re.compile(r"__st(?:wb|cg|cs|wt)")
CASTS = frozenset({"static_cast", "reinterpret_cast", "const_cast", "narrow_cast"})
SHUFFLES = re.compile(r"__shfl\w*")
ASSERTIONS = re.compile(r"ASSERT|CHECK|^assert$")
EXITS = re.compile(r"ABORT|^abort$|^exit$|THROW|^__trap$")
# These take any integer, or convert it in a way that does not depend on its width.
WIDTH_BLIND = re.compile(
    r"__shfl\w*|__builtin_(?:expect|assume)|curand\w*|hiprand\w*|[a-z0-9_]+f|pow|sqrt|log2?|exp|ceil|floor|abs"
    r"|__(?:u?int|float)2\w+|make_(?:coord|shape|stride)|\w*(?:ASSERT|CHECK|UNUSED|LOG)\w*|assert|empty|zeros"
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
    r"\b(?:ld|st|atom|red|fence|membar|bar|barrier|shfl|mma|vote|multimem|cp\.async)(?:\.[\w:]+)+|\bs_waitcnt\w*|\bs_barrier"
)
_ACCESSES = {"ld": Effect.LOAD, "st": Effect.STORE, "atom": Effect.ATOMIC, "red": Effect.ATOMIC, "cp": Effect.LOAD}
_OTHERS = dict.fromkeys(("fence", "membar", "s_waitcnt", "s_waitcnt_vscnt"), Effect.FENCE)
_OTHERS |= dict.fromkeys(("bar", "barrier", "s_barrier"), Effect.BARRIER)
_OTHERS |= dict.fromkeys(("shfl", "mma", "vote"), Effect.WARP)


def arithmetic(name: str) -> Op | None:
    return next((op for op, pattern in _ARITHMETIC if pattern.fullmatch(name)), None)


def synchronising(name: str) -> Effect | None:
    return next((effect for effect, pattern in _SYNCHRONISING if pattern.fullmatch(name)), None)


def scope_in(text: str) -> str:
    lower = text.lower()
    if re.search(r"_system\b|\.sys\b", lower):
        return "system"
    return "block" if re.search(r"(?:scope|threadfence|atomic[a-z]+)_(?:block|workgroup)\b|\.cta\b", lower) else "gpu"


def call_order(name: str, arguments: Sequence[Syntax], owner: str | None) -> Order:
    """`owner` is the type of the `atomic_ref` whose method this is. Its defaults are the strongest there are."""
    spelled = next((a for a in arguments if re.search(r"memory_order|_ATOMIC_", a.text)), None)
    word = spelled.text.lower() if spelled else "relaxed" if name[0] != "_" and owner is None else "seq_cst"
    # Only a builtin takes a scope, as its last argument. What the others are called says nothing.
    last = arguments[-1:] if name[0] == "_" and owner is None else ()
    scopes = " ".join([name, owner or "", *(a.text for a in last if "scope" in a.text.lower())])
    is_unscoped = (owner is not None or name.startswith(("__nv", "__atomic"))) and "scope" not in scopes.lower()
    acquires, releases = (not re.search(f"relaxed|{other}", word) for other in ("release", "acquire|consume"))
    return Order(acquires, releases, "system" if is_unscoped else scope_in(scopes), spelled)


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
        order = Order(both or "acquire" in parts, both or "release" in parts, scope_in(match[0]), code)
        if head in _OTHERS and "proxy" not in parts:
            found.append((Effect.WARP if "warp" in parts else _OTHERS[head], order, None))
        elif head in _ACCESSES and (operands := re.findall(r"\[\s*%(\d+)", text[match.end() :].partition(";")[0])):
            watched = head in ("atom", "red") or bool({"volatile", "relaxed", "acquire", "release"} & {*parts})
            local = head != "cp" and any(part.startswith("shared") for part in parts)
            found += [] if local else [(_ACCESSES[head], order if watched else None, int(operands[-1]))]
    return found
