"""Whatever the sizes, the chosen cut fits the card and the workspace."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shard.kernels.cuda.bindings import Matrix
from shard.kernels.cuda.context import WORKSPACE_COUNTERS, WORKSPACE_FLOATS
from shard.kernels.cuda.tiles import TILE, ceil_div
from shard.kernels.cuda.tiling import mma_tiling, wgmma_tilings
from shard.kernels.fp8 import PACKED_TOKENS

matrices = st.builds(
    Matrix,
    channel_tiles=st.integers(1, 2048),
    input_tiles=st.integers(1, 512),
    tile_bytes=st.sampled_from([8704, 9728, 12288, 16896, 18944, 20480]),
)
token_counts = st.integers(1, 300) | st.integers(1, 140_000)
processor_counts = st.integers(14, 192)


@settings(max_examples=300)
@given(token_counts, matrices, processor_counts, st.booleans())
def test_hopper(tokens, matrix, processors, fp8):
    fp8 &= tokens >= PACKED_TOKENS.start
    for cut in wgmma_tilings(tokens, matrix, processors, fp8=fp8):
        assert not fp8 or cut.tokens in (64, 128, 192)
        slot = cut.tokens * TILE * (1 if fp8 else 2) + matrix.tile_bytes
        messages = ceil_div(8, cut.split) * (cut.split - 1) * cut.tokens * 64
        assert 2 <= cut.stages <= 8
        assert 1 <= cut.split <= min(8, matrix.input_tiles)
        assert max(cut.stages * slot, messages) <= 226 << 10
        if cut.tokens <= 16:
            # The messages lie beside the ring, and the driver adds 1 KiB to a block.
            block_bytes = cut.stages * slot + messages + 1280
            assert block_bytes * (cut.most_blocks // processors) <= 228 << 10


@settings(max_examples=300)
@given(token_counts, matrices, processor_counts)
def test_launches_compute_each_channel_once(tokens, matrix, processors):
    spans = [range(t.first_tile, t.end_tile) for t in wgmma_tilings(tokens, matrix, processors)]
    assert all(spans)
    assert [tile for span in spans for tile in span] == list(range(matrix.channel_tiles))


def test_a_thin_last_wave_is_cut_finer():
    """448 blocks of 256 tokens would be 3.4 waves on 132 SMs."""
    first, second = wgmma_tilings(512, Matrix(None, 224, 32, 8704), 132)
    assert (first.tokens, first.end_tile * 2) == (256, 3 * 132)
    assert second.tokens == 128


@pytest.mark.parametrize(
    ("tokens", "channel_tiles", "input_tiles", "launches"),
    [
        (1, 32, 112, [(6, 32)]),
        (1, 28, 148, [(8, 28)]),
        (1, 12, 70, [(6, 12)]),
        (1, 128, 24, [(2, 128)]),
        (1, 128, 16, [(1, 128)]),
        (32, 224, 32, [(1, 224)]),
        (16, 296, 28, [(2, 296)]),
        (32, 296, 28, [(1, 264), (3, 296)]),
        (64, 448, 64, [(1, 264), (2, 448)]),
        (64, 512, 40, [(1, 512)]),
    ],
)
def test_a_short_gemm_fills_the_card(tokens, channel_tiles, input_tiles, launches):
    cuts = wgmma_tilings(tokens, Matrix(None, channel_tiles, input_tiles, 8704), 132)
    assert [(cut.split, cut.end_tile) for cut in cuts] == launches


@given(token_counts, matrices, processor_counts)
def test_older_cards(tokens, matrix, processors):
    cut = mma_tiling(tokens, matrix, processors)
    pieces = ceil_div(tokens, cut.tokens) * matrix.channel_tiles
    assert 1 <= cut.split <= matrix.input_tiles
    if cut.split > 1:
        assert pieces <= WORKSPACE_COUNTERS
        assert pieces * cut.split * cut.tokens * TILE <= WORKSPACE_FLOATS
