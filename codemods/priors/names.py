"""What conventional names say about a value. Names rank a finding; no rewrite is safe because of one."""

import re
from functools import cache

from codemods.priors.model import Role


@cache
def words(name: str) -> str:
    """`numKVHeads` and `NUM_KV_HEADS` both become `num_kv_heads`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name).lower().strip("_")


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{pattern})\d*(?:_|$)")


_COUNT = r"(?:n|num|total|max|max_num|nr)_?"
_SIZES = (
    (Role.SMALL, _word(r"(?:elem(?:ent)?|type|item)_?size|^rank$|warp_size|cluster\w*|nodes|devices|gpus")),
    (Role.HIDDEN, _word(r"(?:numel|elem\w*|elts|vals|values|vecs|bytes)_per_(?:group|block|row|token|page|channel)")),
    (Role.HIDDEN, _word(r"(?:token|inner|model)_?dim|(?:size|prob|gemm)_[nk]")),
    (Role.ROWS, _word(r"(?:size|prob|gemm)_m")),
    (Role.ELEMENTS, _word(r"nbytes|total_(?:count|threads)")),
    (Role.TILE, _word(r"n?threads|blck")),
    (Role.SMALL, _word(r"(?:blocks|ctas)_per_sm|^(?:max_)?num_draft_tokens$|(?:spec|decode)_query_len")),
    (Role.PAGES, _word(r"max_(?:num_)?(?:blocks|pages)\w*|(?:blocks|pages)_per_(?:seq|req)\w*|table_(?:width|cols?)")),
    (Role.TILE, _word(r"(?:rows|tokens|elements|elems|items|cols)_per_(?:block|thread|tile|cta|page|warp)")),
    (Role.HEADS, _word(r"(?:heads?|queries|q)_per_\w+|(?:gqa|kv)_\w*group\w*|\w*heads_\w*ratio")),
    (
        Role.SPLITS,
        _word(r"n?sms?|sm_count|multi_processor_count|cus|n?splits?|ksplit|splitk|segments|n?parts|partitions|ctas"),
    ),
    (Role.SPLITS, _word(rf"{_COUNT}(?:chunks|programs|layers|warps|stages|workers|[a-z]*cores?)|layers|cu_count")),
    (Role.ROWS, _word(rf"{_COUNT}(?:\w+_)?(?:blocks|pages|tiles)")),
    (Role.HIDDEN, _word(r"(?:page|row|token|slot|item)_(?:bytes|words)")),
    (Role.TILE, _word(r"block|blk|tile|page|chunk|[xyr]block|vec|group_(?:size|[mnk])|window")),
    (Role.SMALL, _word(r"(?:spec|speculative)_(?:tokens|len)|draft_tokens?_\w+|(?:state|conv)_len|pad_[hwd]|ngram")),
    (Role.SMALL, _word(r"(?:[tdcep]p|dcp|local|my|world)_rank|rank_in_group")),
    (Role.ROWS, _word(rf"{_COUNT}\w+_rows$")),
    (Role.TOP_K, _word(r"top_?k")),
    (Role.EXPERTS, _word(r"experts?")),
    (Role.VOCABULARY, _word(r"vocab\w*|classes")),
    (
        Role.HEAD_SIZE,
        _word(r"head_?(?:dim|size|d)|[dh]_?head|hdim|hd|d_?state|state_(?:dim|size)|d[kv]|l[kqv]|d_q?[kv]"),
    ),
    (
        Role.HEAD_SIZE,
        _word(r"(?:qk|[qkv]|key|value|pe|scale)_dim|rank|rot|rotary|rope|nope|half|dmodel"),
    ),
    (
        Role.HEADS,
        _word(r"n?_?heads|^head$|head_num|num_(?:\w+_)?head|n_?[qkv]*h|n_head|h_?(?:q|k|v|kv|g|qo)|[qkv]h"),
    ),
    (Role.ELEMENTS, _word(r"[xn]?numel|n?elements?|n?elems?|elem_cnt|num_tasks|total_(?:size|work)")),
    (Role.HIDDEN, _word(r"hidden|n?cols?|columns|d_model|intermediate|inter|features?|channels|embed\w*|dim")),
    (Role.OTHER, _word(r"width|height")),
    (Role.BATCH, _word(r"n?batch(?:es)?|nchannels|nsamples|bs|bsz|reqs|requests|seqs|sequences")),
    (Role.ROWS, _word(r"n?tokens?|toks|n?rows|seq_?len\w*|seq|[qkv]*_?len|length|slots|ctx|positions|capacity")),
    (Role.SMALL, _word(r"world|ratio|loras|slices|steps|spec|draft|bits|pack\w*|factor|mult|repeat|ndim|ranks|[tdc]p")),
    (Role.SMALL, _word(r"kernel_(?:size|[hwd])|dilation|padding")),
)
_LETTERS = {
    "b": Role.BATCH,
    **dict.fromkeys(("m", "t", "s", "l", "em"), Role.ROWS),
    "h": Role.HEADS,
    "g": Role.HEADS,
    "e": Role.EXPERTS,
    "r": Role.HEAD_SIZE,
    **dict.fromkeys(("n", "k", "d", "c"), Role.HIDDEN),
    "v": Role.VOCABULARY,
    "w": Role.OTHER,
}
_TILE_LETTERS = re.compile(r"B[A-GI-RT-Z]\d?|BS|BLK[A-Z]*")
_LOADED = (
    (Role.SPLITS, _word(r"(?:kv|num)_splits")),
    (Role.SMALL, _word(r"rejected|draft_step|weight_indices")),
    (Role.ROWS, _word(r"offsets?|start|starts|end|cu|indptr|loc|bos|eos|tokens?|lens?|seqlens?|slots?|blocks?|pages?")),
    (Role.EXPERTS, _word(r"experts?|eid")),
    (Role.SMALL, _word(r"loras?|adapters?|ranks?|accepted")),
    (Role.REQUESTS, _word(r"reqs?|requests?|seq_(?:idx|id)|batch_(?:idx|id|ids|indices)|i_[nb]|idx_seq")),
)
_INDEXES = (
    (Role.ROWS, _word(r"tokens?|rows?")),
    (Role.BATCH, _word(r"bh|nh")),
    (Role.HEADS, _word(r"[a-z]{0,3}h|heads?|hq|hk|hv")),
    (Role.BATCH, _word(r"[a-z]{0,3}b|batch|bid|req|seq")),
    (Role.EXPERTS, _word(r"e|expert")),
    (Role.SPLITS, _word(r"split|k|v|d|layer")),
)
_USUALLY_INT64 = _word(r"positions|position_ids|slot_mappings?|labels?|targets?|input_ids")
_INDEX_TENSOR = _word(
    r"ids?|idx|index|indices|positions|mapping|lens|seqlens|lengths|locs?|indptr|offsets|starts?|slots|pages|labels|counts"
)
_PER_SEQUENCE = _word(r"cu|indptr|start_loc|seqused|(?:seq|context|query|prefix)_?lens")
_PROCESSORS = _word(r"sms?|multi_?processor_count|cus|cores|programs|workers")
_STRIDE = re.compile(r"stride|pitch|_s\d$|^s_?[a-z]{1,2}\d$|^ld[a-z]$")
_STRIDE_DEPTHS = (
    _word(r"d|dim|cols?"),
    _word(r"h|heads?"),
    _word(r"rows?|tokens?|seq"),
    _word(r"b|batch|block|page|layer"),
)
_TILE_COUNT = re.compile(r"(?:total|num|n)_?tiles(?:_total)?|tile_count")
_BLOCKS = _word(r"grid|n?blocks?")
_GROUPS = _word(r"n?groups")
_PAGE_TABLE = _word(r"(?:block|page)_?tables?|bt")
_WIDE_FLAG = _word(r"int64|i64|64_?bit|long_index\w*|large|big|wide_(?:offsets?|index\w*)|(?:idx|index|offsets?)_?64")
_NARROW_FLAG = _word(r"int32|i32|32_?bit")


@cache
def size_role(name: str) -> Role | None:
    """The role that a descriptive name gives a size."""
    if _TILE_LETTERS.fullmatch(name):
        return Role.TILE
    return next((role for role, pattern in _SIZES if pattern.search(words(name))), None)


def letter_role(name: str, per_head: bool) -> Role | None:
    """The role of a one-letter size. Beside a head count, K, V and D are the sizes of one head."""
    letter = words(name)
    if per_head and letter in ("k", "v", "d", "e"):
        return Role.HEAD_SIZE
    return _LETTERS.get(letter)


def loaded_role(name: str) -> Role | None:
    """The role of an index read from memory, by the name of its variable or its tensor."""
    return next((role for role, pattern in _LOADED if pattern.search(words(name))), None)


def index_role(name: str) -> Role | None:
    """What a program id runs over, by the name of its variable."""
    return next((role for role, pattern in _INDEXES if pattern.search(words(name))), None)


def usually_int64(tensor: str) -> bool:
    return bool(_USUALLY_INT64.search(words(tensor)))


def is_index_tensor(name: str) -> bool:
    return bool(_INDEX_TENSOR.search(words(name)))


def is_per_sequence(tensor: str) -> bool:
    return bool(_PER_SEQUENCE.search(words(tensor)))


def counts_processors(name: str) -> bool:
    return bool(_PROCESSORS.search(words(name)))


def is_stride(name: str) -> bool:
    return bool(_STRIDE.search(words(name)))


def stride_depth(name: str) -> int | None:
    """How far out a stride's name puts its axis."""
    return next((depth for depth, pattern in enumerate(_STRIDE_DEPTHS) if pattern.search(words(name))), None)


def abbreviates_stride(name: str) -> bool:
    """`sb` or `sxm`, which are only strides if the kernel also uses them as such."""
    return bool(re.fullmatch(r"s[a-z]{1,2}\d?", name)) and size_role(name) is None


def counts_groups(name: str) -> bool:
    """Of heads, or of values that share a scale."""
    return bool(_GROUPS.search(words(name)))


def counts_blocks(name: str) -> bool:
    """As `grid_dim` and `hidden_blocks` do, whatever else they say."""
    return bool(_BLOCKS.search(words(name)))


def counts_tiles(name: str) -> bool:
    return bool(_TILE_COUNT.fullmatch(words(name)))


def is_chunk(name: str) -> bool:
    return "chunk" in words(name)


def is_page_table(name: str) -> bool:
    return bool(_PAGE_TABLE.search(words(name)))


def flag_means_wide(name: str) -> bool | None:
    """True for a flag like `LONG_INDEXING`, False for one like `USE_INT32_IDX`, None for any other."""
    if _WIDE_FLAG.search(words(name)):
        return True
    return False if _NARROW_FLAG.search(words(name)) else None
