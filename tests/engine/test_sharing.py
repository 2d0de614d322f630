"""Requests that start alike have their prefix read once, and get the answers that they would."""

from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shard.engine.sharing import PrefixFinder
from shard.kernels.batch import BLOCK_SIZE, MOST_SHARERS
from shard.runner import SharedPrefix, most_shared_prefixes
from tests.engine.harness import TEXT, assert_greedy


class Decoding:
    """A request made of pieces, each a name and a number of blocks."""

    def __init__(self, *pieces):
        digests, path = [], ""
        for name, blocks in pieces:
            path += f"{name}{blocks}/"
            digests += _digests(path, blocks)
        self.table, self.length = SimpleNamespace(digests=digests), len(digests) * BLOCK_SIZE + 1


@cache
def _digests(path, blocks):
    return [f"{path}{block}".encode() for block in range(blocks)]


def arranged(batch):
    order, prefixes = PrefixFinder().arrange(batch)
    assert sorted(map(id, order)) == sorted(map(id, batch))
    return order, prefixes


def test_a_crowd_with_one_system_prompt():
    batch = [Decoding(("system", 512), (f"user{n}", n % 5)) for n in range(64)]
    assert arranged(batch)[1] == [SharedPrefix(16, 8192)] * 4


def test_a_short_match_does_not_spoil_a_long_one():
    long = [Decoding(("system", 20), ("book", 500), (f"user{n}", 1)) for n in range(7)]
    order, prefixes = arranged([Decoding(("system", 20), ("another", 3)), *long])
    assert prefixes == [SharedPrefix(7, 520 * BLOCK_SIZE)]
    assert set(order[:7]) == set(long)


@pytest.mark.parametrize(
    "batch",
    [
        [Decoding(("short", 15)) for _ in range(128)],
        [Decoding(("little in all", 100)) for _ in range(8)],
        [Decoding(("system", 200), (f"mostly its own{n}", 300)) for n in range(16)],
        [Decoding(("system", 64), (f"a third its own{n}", 32)) for n in range(32)],
        [Decoding(("too few", 2000)) for _ in range(3)],
        [Decoding() for _ in range(8)],
    ],
)
def test_what_would_not_pay_is_left_alone(batch):
    assert arranged(batch) == (batch, [])


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([3, 400])), max_size=3),
        min_size=1,
        max_size=6,
    ).flatmap(lambda kinds: st.lists(st.sampled_from(kinds), min_size=4, max_size=50))
)
def test_sharers_have_exactly_that_prefix_in_common(kinds):
    order, prefixes = arranged([Decoding(*pieces) for pieces in kinds])
    assert len(prefixes) <= most_shared_prefixes(len(order))
    starts = accumulate((prefix.requests for prefix in prefixes), initial=0)
    for start, (requests, tokens) in zip(starts, prefixes, strict=False):
        assert 2 <= requests <= MOST_SHARERS
        blocks = zip(*(each.table.digests for each in order[start:][:requests]), strict=False)
        assert sum(len(set(digests)) == 1 for digests in blocks) * BLOCK_SIZE == tokens


def serve_two_crowds(router):
    """Returns the requests, in which the two crowds and a stranger are mixed."""
    starts = [TEXT[:100], TEXT[30:96]]
    requests = [router.request([*starts[n % 2], *TEXT[n : 2 * n]], 9 + n) for n in range(9)]
    requests.insert(3, router.request(TEXT[:100], 12, cache_salt="another", sampling={"top_n": 2}))
    router.stream(*requests)
    return requests


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_the_answers_are_those_of_transformers(own_router, eager_to_share, graphs):
    steps = []
    router = own_router(max_batch_size=10, overlap=graphs, broadcast=steps.append)
    router.warmup()
    if graphs:
        router.capture_graphs()
        del router.runner._stepper._prefiller._forward  # these prompts are too many for a graph
    for request in serve_two_crowds(router):
        router.assert_right(request)
    shared = [step.shared for step in steps if getattr(step, "shared", None)]
    assert shared[0] == [SharedPrefix(5, 96), SharedPrefix(4, 64)]
    assert router.metric("cascade_steps_total") == len(shared)


@pytest.mark.gpu
def test_on_a_gpu(own_router, eager_to_share):
    router = own_router(max_batch_size=24, device="cuda", dtype="float16")
    router.warmup()
    for request in serve_two_crowds(router):
        assert_greedy(request.prompt, router.tokens(request), tolerance=0.05)
    assert router.metric("cascade_steps_total") > 0
