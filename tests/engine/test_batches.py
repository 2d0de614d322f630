"""Prefill, Decode, filtering and merging give transformers' tokens, whatever their order."""

from dataclasses import replace

import pytest

from shard.decoding import FinishReason, SamplingOptions
from shard.engine import UnavailableError
from shard.errors import RequestError, SettingsError
from shard.rpc.batches import Newcomer, UnknownBatchError
from tests.engine.harness import CASES, POOL, PROBE, TEXT, assert_greedy, reference_logprobs


def test_text_prompts_give_the_expected_answers(router):
    requests = [router.request(case["prompt"], 24, prompt_logprobs=True) for case in CASES]
    router.run(*requests)
    for request, case in zip(requests, CASES, strict=True):
        tokens, first = router.tokens(request), router.generations[request.id][0]
        assert router.ids(request) == case["greedy_ids"]
        assert [t.logprob for t in tokens] == pytest.approx(case["greedy_logprobs"], abs=2e-3)
        assert "".join(t.text for t in tokens) == case["greedy_text"]
        assert [t.id for t in first.prompt_tokens] == case["prompt_ids"]
        scores = [t.logprob for t in first.prompt_tokens]
        assert scores[0] != scores[0]
        assert scores[1:] == pytest.approx(case["prompt_logprobs"][1:], abs=2e-3)
        assert [g.prompt_length for g in router.generations[request.id]] == [len(scores)] + [0] * 23
        finish = router.finish_of(request)
        assert (finish.reason, finish.generated_tokens) == (FinishReason.LENGTH, 24)
    router.assert_nothing_held()


def test_a_long_prompt_is_cut_into_chunks_while_the_others_decode(router, monkeypatch):
    old = [router.request(TEXT[:9], 12), router.request(TEXT[:20], 12)]
    assert router.prefill(3, old).batch.current_tokens == 2

    steps, run = [], router.runner.run
    monkeypatch.setattr(router.runner, "run", lambda step: (steps.append(step), run(step))[1])
    new = router.request([*TEXT, *TEXT[1:11]], 4, prompt_logprobs=True)
    reply = router.prefill(4, [new], cached=3, chunked=[new])
    while len(router.tokens(old[0])) < 12:
        assert [each.request_id for each in reply.generations[:2]] == [each.id for each in old]
        assert reply.batch.current_tokens <= 64
        reply = router.decode(3)
    router.finish(reply)
    chunks = [(chunk.start, chunk.end) for step in steps for chunk in step.chunks]
    assert chunks == [(0, 64), (64, 128), (128, 150)]
    for request in (*old, new):
        router.assert_right(request)
    expected = reference_logprobs(new.prompt)[range(149), new.prompt[1:]].tolist()
    scores = [token.logprob for token in router.generations[new.id][0].prompt_tokens]
    assert scores[1:] == pytest.approx(expected, abs=2e-3)


def test_a_prefill_without_the_running_batch_answers_for_its_own_alone(router):
    kept, dropped, late = (router.request(TEXT[:length], 9) for length in (5, 33, 17))
    router.prefill(3, [kept, dropped])
    router.decode(3)
    assert [g.request_id for g in router.prefill(4, [late]).generations] == [late.id]

    reply = router.decode(3, 4)
    assert (len(reply.generations), reply.batch.id) == (3, 3)
    assert reply.concat_ns is not None
    assert router.batches.filter(3, [kept.id, late.id]).request_ids == [kept.id, late.id]
    router.finish(reply)
    router.assert_right(kept)
    router.assert_right(late)
    assert len(router.tokens(dropped)) == 3
    router.assert_nothing_held()


@pytest.mark.parametrize("speculate", [0, 2])
def test_more_requests_and_tokens_than_a_step_holds_wait_their_turn(routers, overlap, speculate):
    router = routers(overlap=overlap, max_batch_size=3, step_tokens=24, speculate=speculate)
    requests = [router.request(TEXT[start : start + 5 * start], 3 + start) for start in range(1, 9)]
    reply = router.prefill(0, requests)
    assert [each.request_id for each in reply.generations] == [each.id for each in requests[:3]]
    router.finish(reply)
    for request in requests:
        router.assert_right(request)


def test_the_blocks_of_a_request_that_stopped_early_serve_the_next(router):
    stopped = router.request(CASES[0]["prompt"], 24, stopping={"stop_strings": ("Boo",)})
    router.run(stopped)
    assert router.finish_of(stopped).reason is FinishReason.STOP_SEQUENCE
    assert router.finish_of(stopped).text == ". Boo"

    heir = router.request(TEXT[40:70], 4)
    router.run(heir)
    router.assert_right(heir)


def test_a_request_that_fills_its_blocks_exactly_writes_no_further(router):
    neighbour, exact = router.request(TEXT[:20], 20), router.request(TEXT[:12], 5)
    router.run(neighbour, exact)
    router.assert_right(neighbour)
    router.assert_right(exact)


def test_truncation_keeps_the_end_and_loses_the_bos(router):
    request = router.request(CASES[1]["prompt"], 4, truncate=10, prompt_logprobs=True)
    router.run(request)
    prompt = router.generations[request.id][0].prompt_tokens
    assert [token.id for token in prompt] == CASES[1]["prompt_ids"][-10:]


def test_a_seeded_answer_does_not_depend_on_its_company(router):
    sampling = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5, "seed": 2**64 - 1}
    alone = router.request(TEXT[:70], 12, sampling=sampling)
    router.run(alone)
    assert router.finish_of(alone).seed == 2**64 - 1

    other = router.request(TEXT[:100], 9, sampling={"frequency_penalty": 1.05, "watermark": True})
    crowded = router.request(TEXT[:70], 12, sampling=sampling, cache_salt="other")
    late = router.request(TEXT[:3], 12, sampling={"top_k": 5, "top_n": 2})
    router.prefill(1, [other])
    router.prefill(2, [crowded], cached=1, chunked=[crowded])
    router.prefill(3, [late])
    router.decode(1, 3)
    router.decode(1)
    router.batches.filter(1, [crowded.id, late.id])
    router.finish(router.decode(1))
    assert router.ids(crowded) == router.ids(alone)

    reseeded = replace(alone, id=99, sampling=SamplingOptions(**{**sampling, "seed": 1}))
    router.run(reseeded)
    assert router.ids(reseeded) != router.ids(alone)


def test_requests_need_no_warmup(own_router):
    router = own_router()
    requests = [router.request(TEXT[start : 30 + start], 6) for start in range(3)]
    router.run(*requests)
    for request in requests:
        router.assert_right(request)
    assert router.metric("kv_cache_capacity_tokens") == POOL


def test_a_probe_disturbs_nothing_and_counts_as_no_request(router):
    names = "generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count"
    before = [router.metric(name) for name in names]
    request = router.request(TEXT[:20], 6)
    reply = router.prefill(0, [request])
    probed = router.batches.probe(PROBE)
    assert probed.batch is None
    assert probed.generations[0].finish.reason is FinishReason.LENGTH
    router.finish(reply)
    router.assert_right(request)
    assert [router.metric(name) - was for name, was in zip(names, before, strict=True)] == [
        6,
        20,
        1,
    ]


def test_a_probe_passes_while_every_row_is_taken(routers, overlap):
    router = routers(overlap=overlap, max_batch_size=2, speculate=3)
    requests = [router.request(TEXT[:9], 30) for _ in range(2)]
    reply = router.prefill(0, requests)
    assert router.batches.probe(PROBE).batch is None
    router.finish(reply)
    for request in requests:
        router.assert_right(request)
    router.assert_nothing_held()


def test_a_claim_of_cached_tokens_is_only_counted(router):
    before = router.metric("prefix_rejected_tokens_total")
    for _ in range(2):  # false the first time, and true the second
        request = router.request(TEXT[3:60], 1)
        (generation,) = router.batches.prefill(0, [Newcomer(request, cache_len=48)]).generations
        assert_greedy(request.prompt, generation.tokens)
        assert router.metric("prefix_rejected_tokens_total") == before + 48


def test_unknown_batches(router):
    request = router.request(TEXT[:8], 4)
    reply = router.prefill(0, [request])
    with pytest.raises(UnknownBatchError, match="no batch 7"):
        router.decode(0, 7)
    with pytest.raises(UnknownBatchError, match="no batch 7"):
        router.prefill(1, [router.request(TEXT[:8])], cached=7)
    router.batches.clear(7)
    assert router.batches.filter(7, [1, 2]).request_ids == [1, 2]
    assert router.decode().batch is None
    assert router.prefill(9, []).batch is None
    router.finish(reply)
    router.assert_right(request)
    router.assert_nothing_held()


def test_a_failed_prefill_takes_with_it_what_the_router_gives_up(router):
    twin = router.request(TEXT[:8])
    router.prefill(0, [router.request(TEXT[:8])])
    router.prefill(1, [router.request(TEXT[:8])])
    for options, left in (({}, 2), ({"cached": 1}, 1), ({"fails_all": True}, 0)):
        with pytest.raises(RequestError, match="same id"):
            router.prefill(2, [twin, twin], **options)
        assert router.metric("running_requests") == left


def test_only_a_warmup_that_changes_the_limits_starts_afresh(own_router):
    router = own_router()
    assert router.warmup(64, 100, 128).max_input_tokens == 100
    first = router.request(TEXT[:40], 40)
    router.prefill(0, [first])
    with pytest.raises(SettingsError, match="positions"):
        router.warmup(64, None, 10**6)
    router.warmup(64, 100, 128)
    reply = router.decode(0)

    assert router.warmup(32, None, 200).max_total_tokens == 200
    router.assert_nothing_held()
    with pytest.raises(UnavailableError, match="other limits"):
        router.finish(reply)
    again = router.request(TEXT[:40], 4)
    router.run(again)
    router.assert_right(again)
    assert router.metric("prefix_hit_tokens_total") == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_request_to_a_step_gives_the_same_bits_in_any_company(own_router, device, dtype):
    router = own_router(device=device, dtype=dtype, max_batch_size=1, prefix_caching=False)
    alone, crowded = (router.request(TEXT[:45], sampling={"do_sample": True}) for _ in range(2))
    router.run(alone)
    router.run(router.request(TEXT[:90], 3), crowded, router.request(TEXT[:2], 12))
    assert router.tokens(crowded) == router.tokens(alone)


def test_prompt_logprobs_are_computed_in_slices(router, monkeypatch):
    logits, rows = router.runner.model.logits, []
    monkeypatch.setattr(
        router.runner.model, "logits", lambda x: (rows.append(len(x)), logits(x))[1]
    )
    requests = [router.request(prompt, 1, prompt_logprobs=True) for prompt in (TEXT, [1], TEXT[9:])]
    router.run(*requests)
    assert max(rows) == router.settings.max_batch_size
    for request in requests:
        prompt = request.prompt
        expected = reference_logprobs(prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
        scores = [token.logprob for token in router.generations[request.id][0].prompt_tokens]
        assert scores[1:] == pytest.approx(expected, abs=2e-3)
