"""Chooses how each GPU operation is divided among thread blocks and warps.

The choice depends on the operation's sizes and on the device. The order of floating-point additions
must never depend on the number of tokens, so that a token's logits are the same in any batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

from genloop.kernels.schedule import MAX_INLINE_INPUT_BYTES
from genloop.kernels.structs import MAX_PASS_TOKENS
from genloop_models.planning.step_program import ITEM_BYTES, Attention, Matrix

_STATIC_BYTES = 3 << 10  # Set aside in each block for the kernel's static shared memory.
_LINE_BYTES = 128  # `source/matmul.cuh` defines the terms tile, line, unit and stage.


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class KernelSettings:
    """The device limits and tuning parameters that determine kernel launch configurations.

    The defaults were tuned for Gemma 4 on an H200.
    """

    multiprocessors: int
    max_shared_bytes: int  # The most shared memory that a block may have.
    threads: int = 256
    prefetch_bytes: int = 74 << 10  # A matmul's block prefetches up to this many bytes of weights.
    # The limit on a block's shared memory when two blocks must fit on a multiprocessor.
    overlap_shared_bytes: int = 113 << 10
    max_unit_lines: int = 3
    one_line_unit_limit: int = 12  # If a warp has at most this many lines, its units have one each.
    lines_before_overlap: int = 4  # A warp sums this many before it lets the next kernel start.
    min_overlap_lines: int = 6  # It sums fewer first, if necessary to leave this many for later.
    delayed_overlap_limit: int = 24  # A warp with more lines lets the next kernel start at once.
    tile_elements: int = 16384  # Key elements (rows times head size) in one tile of attention.
    expert_blocks: int = 2  # Blocks per multiprocessor for MoE matmuls, in steps of several tokens.
    splits_per_lane: int = 4  # How many of attention's partial results each lane of a merge reads.

    @property
    def warps(self) -> int:
        return self.threads // 32


class MatmulTiling(NamedTuple):
    unit_lines: int
    row_sums: int
    blocks: int
    stages: int
    units_before_overlap: int
    holds_input: bool
    shared_bytes: int


def row_bytes(matrix: Matrix) -> int:
    return matrix.columns * (matrix.bits or 8 * ITEM_BYTES[matrix.values.dtype]) // 8


def matmul_tiling(
    settings: KernelSettings,
    matrix: Matrix,
    num_tiles: int,
    num_summed_experts: int,
    num_tokens: int,
    num_blocks: int,
    input_bytes: int,
    is_inline: bool,
    overlaps_next: bool,
) -> MatmulTiling:
    """Choose a matmul's launch configuration and shared memory layout.

    - `num_tiles`: the number of 16-row tiles in the weight matrix.
    - `num_summed_experts`: how many MoE experts add into each output, or 1 for a dense matmul.
    - `num_tokens`: how many tokens each thread block handles.
    - `num_blocks`: the preferred number of thread blocks.
    - `input_bytes`: the size of one token's input.
    - `is_inline`: whether the matmul's kernel also computes the input, such as a norm's result.
    - `overlaps_next`: whether to leave enough shared memory for the next kernel to start early.
    """
    row_lines = ceil_div(row_bytes(matrix), _LINE_BYTES)

    def units_of_a_warp(own_tiles: int, lines: int) -> int:
        return ceil_div(own_tiles * num_summed_experts * ceil_div(row_lines, lines), settings.warps)

    # A unit's own overhead takes about as long as a line.
    usual_tiles = ceil_div(num_tiles, settings.multiprocessors)
    is_long = units_of_a_warp(usual_tiles, 1) > settings.one_line_unit_limit
    most = settings.max_unit_lines if is_long else 1
    lines = min(range(1, most + 1), key=lambda n: units_of_a_warp(usual_tiles, n) * (n + 1))
    scale_bytes = ITEM_BYTES[matrix.scales.dtype] if matrix.scales else 4
    scales = ceil_div(8 * _LINE_BYTES // matrix.bits, matrix.block) if matrix.bits else 1
    line_bytes = _LINE_BYTES + scales * (8 * scale_bytes + matrix.offset_bits) // 8
    warps_bytes, sums_bytes = settings.warps * 16 * line_bytes, 64 * num_summed_experts
    least_room = min(settings.max_shared_bytes, settings.overlap_shared_bytes) - _STATIC_BYTES
    # A block must hold any input that it may compute itself.
    inline_bytes = input_bytes + ceil_div(row_lines, lines) * sums_bytes
    if input_bytes <= MAX_INLINE_INPUT_BYTES and lines * warps_bytes + inline_bytes > least_room:
        lines = 1
    stage_bytes, row_sums = lines * warps_bytes, ceil_div(row_lines, lines)
    if stage_bytes + row_sums * MAX_PASS_TOKENS * sums_bytes > least_room:
        row_sums = min(row_sums, settings.warps)
    tile_bytes = row_sums * num_tokens * sums_bytes

    overlap_limit = settings.overlap_shared_bytes if overlaps_next else 1 << 30
    room = min(settings.max_shared_bytes, overlap_limit) - _STATIC_BYTES
    holds_input = is_inline or num_tokens * input_bytes + tile_bytes + stage_bytes <= room
    held_bytes = num_tokens * input_bytes * holds_input
    most_tiles = max((room - held_bytes - stage_bytes) // tile_bytes, 1)
    num_blocks *= ceil_div(num_tiles, num_blocks * most_tiles)
    own_tiles = ceil_div(num_tiles, num_blocks)
    num_blocks = ceil_div(num_tiles, own_tiles)
    others = held_bytes + own_tiles * tile_bytes
    stages = min(settings.prefetch_bytes, room - others) // stage_bytes
    stages = max(min(stages, units_of_a_warp(own_tiles, lines)), 1)
    turns = units_of_a_warp(own_tiles, lines)
    latest = turns - ceil_div(settings.min_overlap_lines, lines)
    alone = min(ceil_div(settings.lines_before_overlap, lines), latest)
    alone = max(alone, 0) if turns * lines <= settings.delayed_overlap_limit else 0
    shared_bytes = stages * stage_bytes + others
    return MatmulTiling(lines, row_sums, num_blocks, stages, alone, holds_input, shared_bytes)


class AttentionTiling(NamedTuple):
    tile_rows: int
    splits: int
    query_head_sets: int  # Of up to 8 query heads, for each KV head.
    merge_lanes: int
    shared_bytes: int


def attention_tiling(settings: KernelSettings, node: Attention) -> AttentionTiling:
    tile = max(min(_floor_power_of_two(settings.tile_elements // node.head_size), 128), 16)
    sets = ceil_div(node.width // node.head_size // node.kv_heads, 8)
    splits = min(max(settings.multiprocessors // (node.kv_heads * sets), 1), 128)
    if node.window:
        if ceil_div(node.window, tile) > splits and tile > 32:
            tile //= 2  # A block with several tiles starts sooner on smaller ones.
        tiles = ceil_div(node.window, tile)
        splits = ceil_div(tiles, ceil_div(tiles, splits))
    parts = min(settings.warps * 16 // tile, ceil_div(node.head_size, 32))
    rows = 2 * ((2 * tile + 8) * (node.head_size + 32) + 8 * (tile + 16))
    ways = min(_floor_power_of_two(max(splits // settings.splits_per_lane, 1)), 32)
    return AttentionTiling(tile, splits, sets, ways, rows + 32 * (parts * (tile + 4) + 1))


def shortlist_tiling(width: int, top_k: int) -> tuple[int, int]:
    """Choose how to divide a search for the `top_k` largest of `width` logits among warps.

    Each warp scans a share of the logits and keeps its few best. Return the number of warps, and
    how many logits each keeps.
    """
    kept = 1 if top_k == 1 else 4
    # Logits are dealt to the warps round-robin, and the best token ids may be a power of two apart.
    # `| 1` makes the number of warps odd, so that such ids do not all land on one warp.
    return min(max(8 * top_k, ceil_div(width, 256)), ceil_div(width, kept), 1024) | 1, kept


def _floor_power_of_two(n: int) -> int:
    return 1 << n.bit_length() - 1
