"""Adapters come and go between steps, and no request reads KV that other weights wrote."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from shard.adapters import AdapterSpec
from tests.support.checkpoints import CHECKPOINTS, expected_cases

SPEC = AdapterSpec((str(CHECKPOINTS / "lora-adapter"),), source="local")
ADAPTED = expected_cases("lora-adapter")[2]
PROMPT = ADAPTED["prompt_ids"]


@pytest.fixture
def router(routers, overlap):
    router = routers(overlap=overlap, max_batch_size=4, adapter_memory=2**21)
    router.engine.adapters.router_started()  # tests share their engine
    router.engine.adapters.load(1, SPEC)
    return router


def assert_answer(router, request):
    if not request.adapter:
        router.assert_right(request)
        return
    assert router.ids(request) == ADAPTED["greedy_ids"]
    logprobs = [token.logprob for token in router.tokens(request)]
    assert logprobs == pytest.approx(ADAPTED["greedy_logprobs"], abs=2e-3)


def test_a_prefix_is_reused_only_under_the_weights_that_wrote_it(router):
    blocks = router.request(PROMPT, 24).blocks
    for adapter, hits in ((None, None), (1, 0), (1, 128), (0, 0)):
        before = router.metric("prefix_hit_tokens_total")
        request = router.request(PROMPT, 24, blocks=blocks, cache_len=128, adapter=adapter)
        router.run(request)
        assert_answer(router, request)
        assert hits in (None, router.metric("prefix_hit_tokens_total") - before)


def test_a_request_cannot_overwrite_a_prefix_that_other_weights_are_reading(router):
    reader = router.request(PROMPT, 24)
    reply = router.prefill(0, [reader])
    writer = router.request(PROMPT, 24, blocks=reader.blocks[:8], cache_len=128, adapter=1)
    router.run(writer)
    router.finish(reply)
    assert_answer(router, reader)
    assert "in use" in router.finish_of(writer).fault


def test_an_offloaded_adapter_answers_while_its_room_is_not_needed(router):
    running, late = (router.request(PROMPT, 24, adapter=1) for _ in range(2))
    reply = router.prefill(0, [running])
    router.engine.adapters.offload(1)
    router.run(late)
    router.engine.adapters.load(1, SPEC)
    router.finish(reply)
    assert_answer(router, running)
    assert_answer(router, late)


def fill_the_pool(adapters):
    """Returns an index that is not loaded."""
    fitting = int(1 / adapters.download(SPEC))
    for index in range(2, fitting + 1):
        adapters.load(index, SPEC)
    return fitting + 1


def test_a_load_takes_the_room_of_an_adapter_that_is_not_in_use(router):
    adapters = router.engine.adapters
    unloaded = fill_the_pool(adapters)
    running, refused = (router.request(PROMPT, 24, adapter=index) for index in (1, 2))
    reply = router.prefill(0, [running])
    adapters.offload(1)
    adapters.offload(2)
    adapters.load(unloaded, SPEC)
    router.finish(reply)
    router.run(refused)
    assert_answer(router, running)
    assert "not loaded" in router.finish_of(refused).fault


def test_a_load_waits_for_the_requests_in_the_only_room_there_is(router):
    adapters = router.engine.adapters
    unloaded = fill_the_pool(adapters)
    running, later = (router.request(PROMPT, 24, adapter=index) for index in (1, unloaded))
    reply = router.prefill(0, [running])
    adapters.offload(1)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(adapters.load, unloaded, SPEC)
        assert not wait([loading], timeout=0.2).done
        router.finish(reply)
        loading.result()
    router.run(later)
    assert_answer(router, running)
    assert_answer(router, later)


def test_a_load_that_has_waited_too_long_ends_only_the_requests_in_its_way(router, monkeypatch):
    monkeypatch.setattr("shard.adapters.registry._SECONDS_FOR_ROOM", 0)
    unloaded = fill_the_pool(router.engine.adapters)
    base, kept, lost = (router.request(PROMPT, 24, adapter=index) for index in (None, 2, 1))
    router.prefill(0, [base, kept, lost])
    router.decode(0)
    router.engine.adapters.offload(1)
    router.engine.adapters.load(unloaded, SPEC)
    router.finish(router.decode(0))
    assert_answer(router, base)
    assert_answer(router, kept)
    *sent, _ = router.ids(lost)
    assert sent == ADAPTED["greedy_ids"][: len(sent)]
    assert "offloaded" in router.finish_of(lost).fault
    router.assert_nothing_held()
