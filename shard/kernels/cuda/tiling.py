"""How a GEMM is cut into thread blocks. The same sizes always get the same cut."""

from collections.abc import Iterator
from typing import NamedTuple

from shard.kernels.cuda.bindings import Matrix, Tiling
from shard.kernels.cuda.tiles import PLANE_BYTES, TILE, ceil_div

# The tokens of a block, as csrc/gemm/sm90_gemm.cu compiles them.
_SHORT_BLOCKS = (8, 16, 32, 64)
_LONG_BLOCKS = (128, 192, 256)
# With each split of a short block, the fewest tiles for a block. Clusters of 7 fit badly in a GPC.
_SHORT_SPLITS = {8: 10, 6: 4, 5: 4, 4: 4, 3: 4, 2: 4}
_LARGEST_CLUSTER = 8
_MOST_STAGES = 8
_SHARED_BYTES = 226 << 10  # what one block can have of a Hopper SM, less its barriers
_BESIDE_THE_RING = 11 << 10  # for a block's barriers, and the sums that its cluster sends it
# Clusters of more than two leave some SMs unused, as they cannot straddle two GPCs.
_SHARE_FOR_CLUSTERS = 0.88
_SHARE_FOR_SHORT_CLUSTERS = 0.85  # they also start among the blocks of the kernel before
_TILES_FOR_EVERY_PLACE = 24  # pairs could always fill the card, but gain only with so many inputs
# A second launch costs a little, and the estimates are rough. So it must promise this much.
_GAIN_OF_TWO_LAUNCHES = 1.04
_LONGEST_IN_ONE_LAUNCH = 16  # tokens: such blocks never repay one, and are halved instead


class Cut(NamedTuple):
    """One way to cut a GEMM on Hopper."""

    tokens: int
    split: int
    fp8: bool = False  # activations, which speed up all cuts alike

    def blocks(self, tokens: int, matrix: Matrix) -> int:
        return ceil_div(tokens, self.tokens) * matrix.channel_tiles * self.split

    def microseconds(self, tokens: int, matrix: Matrix, processors: int) -> float:
        """Estimate the busiest SM's time. The constants are fitted to benchmarks/tilings.py."""
        usable = processors if self.split <= 2 else int(processors * _SHARE_FOR_CLUSTERS)
        blocks = ceil_div(self.blocks(tokens, matrix), usable)
        together = 2 if self.tokens in _SHORT_BLOCKS else 1
        per_tile = max(0.243 + 0.0035 * self.tokens, 0.0049 * self.tokens)
        if blocks < together:
            per_tile *= 1.13  # too few warps to hide their latency
        per_wave = 2.65 + (0.015 * self.tokens if self.split > 1 else 0)
        tiles = ceil_div(matrix.input_tiles, self.split)
        return blocks * tiles * per_tile + ceil_div(blocks, together) * per_wave

    def tiling(self, matrix: Matrix, processors: int, first_tile: int = 0) -> Tiling:
        """Rings fill their SMs. Left with room, some SMs would be dealt more blocks than others."""
        together, room = 1, _SHARED_BYTES
        if self.tokens in _SHORT_BLOCKS:
            needs_three = ceil_div(matrix.channel_tiles, processors) == 3
            together = 3 if needs_three and self.tokens <= 16 else 2
            room = _SHARED_BYTES // together - _BESIDE_THE_RING
        slot_bytes = self.tokens * TILE * (1 if self.fp8 else 2) + matrix.tile_bytes
        stages, end_tile = min(room // slot_bytes, _MOST_STAGES), first_tile + matrix.channel_tiles
        return Tiling(self.tokens, self.split, stages, together * processors, first_tile, end_tile)


def cuts(tokens: int, matrix: Matrix, *, fp8: bool = False) -> Iterator[Cut]:
    """Yield the cuts worth trying: none with blocks far too small, or fewer than two tiles each."""
    for block_tokens in (*_SHORT_BLOCKS, *_long_blocks(matrix, fp8)):
        if 2 * block_tokens >= min(tokens, 128):
            for split in range(1, max(1, min(_LARGEST_CLUSTER, matrix.input_tiles // 2)) + 1):
                yield Cut(block_tokens, split, fp8)


def wgmma_cut(tokens: int, matrix: Matrix, processors: int, fp8: bool) -> Cut:
    if tokens > _SHORT_BLOCKS[-1]:
        return min(
            cuts(tokens, matrix, fp8=fp8),
            key=lambda cut: cut.microseconds(tokens, matrix, processors),
        )
    thin_second_wave = 2 * processors < matrix.channel_tiles <= 3 * processors
    halved = thin_second_wave and tokens <= _LONGEST_IN_ONE_LAUNCH
    split = _short_split(matrix, 2 * processors, least=2 if halved else 1)
    return Cut(_short_block(tokens), split, fp8)


def wgmma_tilings(
    tokens: int, matrix: Matrix, processors: int, *, fp8: bool = False
) -> tuple[Tiling, ...]:
    """One launch, or two if its last wave of blocks would leave many SMs idle."""
    whole = wgmma_cut(tokens, matrix, processors, fp8)
    if tokens <= _SHORT_BLOCKS[-1]:
        return _short_tilings(whole, matrix, processors)
    best: tuple[Tiling, ...] = (whole.tiling(matrix, processors),)
    to_beat = whole.microseconds(tokens, matrix, processors) / _GAIN_OF_TWO_LAUNCHES
    for first in (Cut(block_tokens, 1, fp8) for block_tokens in _long_blocks(matrix, fp8)):
        # The first launch takes the channels that fill whole waves, and the rest are cut finer.
        waves = first.blocks(tokens, matrix) // processors
        tiles = waves * processors // ceil_div(tokens, first.tokens)
        if not 0 < tiles < matrix.channel_tiles:
            continue
        head, rest = _narrowed(matrix, tiles), _narrowed(matrix, matrix.channel_tiles - tiles)
        second = wgmma_cut(tokens, rest, processors, fp8)
        time = first.microseconds(tokens, head, processors)
        time += second.microseconds(tokens, rest, processors)
        if time < to_beat:
            to_beat = time
            best = first.tiling(head, processors), second.tiling(rest, processors, tiles)
    return best


def mma_tiling(tokens: int, matrix: Matrix, processors: int) -> Tiling:
    """Share out the inputs until every SM has two blocks, but leave each block four tiles."""
    block_tokens = _short_block(tokens)
    pieces = ceil_div(tokens, block_tokens) * matrix.channel_tiles
    most = max(1, min(matrix.input_tiles // 4, 8))
    split = max(1, min(2 * processors // pieces, most))
    # Twice as many are worth their sums if the SMs then get far more equal shares.
    rounds, finer_rounds = (ceil_div(pieces * each, processors) for each in (split, 2 * split))
    if rounds == 2 and finer_rounds == 3 and 2 * split <= most:
        split *= 2
    return Tiling(tokens=block_tokens, split=split)


def _short_tilings(whole: Cut, matrix: Matrix, processors: int) -> tuple[Tiling, ...]:
    """Two short blocks share an SM. A thin second wave gets a launch of its own, and a split."""
    wave = 2 * processors
    left_over = matrix.channel_tiles - wave
    if whole.tokens <= _LONGEST_IN_ONE_LAUNCH or not 0 < left_over <= 3 * wave // 4:
        return (whole.tiling(matrix, processors),)
    head, rest = _narrowed(matrix, wave), _narrowed(matrix, left_over)
    second = whole._replace(split=_short_split(rest, processors, least=2))
    return whole.tiling(head, processors), second.tiling(rest, processors, wave)


def _short_split(matrix: Matrix, places: int, *, least: int) -> int:
    """The largest split whose blocks all find a place at once, and get enough tiles to repay it."""
    for split, tiles in _SHORT_SPLITS.items():
        takes_all = split == 2 and matrix.input_tiles >= _TILES_FOR_EVERY_PLACE
        usable = places * (1 if takes_all else _SHARE_FOR_SHORT_CLUSTERS)
        fits = matrix.channel_tiles * split <= usable
        if (fits or split == least) and matrix.input_tiles >= tiles * split:
            return split
    return 1


def _narrowed(matrix: Matrix, channel_tiles: int) -> Matrix:
    return Matrix(None, channel_tiles, matrix.input_tiles, matrix.tile_bytes)


def _long_blocks(matrix: Matrix, fp8: bool) -> tuple[int, ...]:
    """The longest has too few slots with 8-bit weights, and too few registers with FP8's sums."""
    return _LONG_BLOCKS[:-1] if fp8 or matrix.tile_bytes >= 2 * PLANE_BYTES else _LONG_BLOCKS


def _short_block(tokens: int) -> int:
    return next((size for size in _SHORT_BLOCKS if tokens <= size), _SHORT_BLOCKS[-1])
