"""A draft changes no answer under any protocol, though steps then give several tokens."""

import grpc
import pytest
import torch

from nibble_proto.vllm_engine_pb2_grpc import VllmEngineStub
from tests.rpc import test_lorax, test_nibble, test_smg
from tests.rpc.test_answers import shards
from tests.support import heads
from tests.support.checkpoints import CHECKPOINTS, LIMITS, assert_logprobs_close
from tests.support.devices import on_each_device
from tests.support.routers import LoraxRouter, TgiRouter
from tests.support.shards import local_shard

pytestmark = pytest.mark.slow

THREE_DRAFTS = {"speculate": 3, "adaptive_drafts": False}


@pytest.fixture(scope="module", params=shards(["awq-gemm"]))
def served(request):
    """The 4-bit model, with the dense one that it was made from as its draft."""
    folder, device, dtype = request.param
    settings = {"device": device, "dtype": dtype, "draft": str(CHECKPOINTS / "base-bf16")}
    with local_shard(folder, **settings, **THREE_DRAFTS) as shard:
        yield shard, dtype


@pytest.fixture
def dtype(served):
    return served[1]


@pytest.fixture
def shard(served):
    """It must keep some drafts in each test."""
    shard, _ = served
    before = shard.metric("shard_accepted_draft_tokens_total")
    yield shard
    assert shard.metric("shard_accepted_draft_tokens_total") > before


@pytest.mark.parametrize("protocol", [TgiRouter, LoraxRouter])
def test_batches(shard, dtype, cases, protocol):
    with protocol(shard.socket) as router:
        router.warmup()
        test_lorax.check(router.run(*map(router.request, cases)), cases, dtype)


def test_one_stream_for_all(shard, dtype, cases):
    with test_nibble.Stream(shard) as stream:
        stream.run(*(test_nibble.request(n, case) for n, case in enumerate(cases)))
        for n, case in enumerate(cases):
            stream.check(n, case, dtype)


def test_a_stream_for_each_that_stops_among_its_drafts(shard, cases):
    prompt, ids = cases[0]["prompt_ids"], cases[0]["greedy_ids"]
    with grpc.insecure_channel(f"unix:{shard.socket}") as channel:
        for stop in ids[6:9]:
            call = test_smg.generate(
                VllmEngineStub(channel), prompt, stream=True, stop_token_ids=[stop]
            )
            *chunks, last = call
            streamed = [token for each in chunks for token in each.chunk.token_ids]
            assert streamed == ids[: ids.index(stop) + 1]
            assert last.complete.finish_reason == "stop"


@on_each_device
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_leaves_the_answers_of_transformers(tmp_path, kind, quantize, device, dtype):
    """A bias leaves three tokens to choose from, so that even a random head is often right."""
    target, head = tmp_path / "target", heads.write_head(tmp_path / "head", kind)
    reference, allowed = heads.write_target(target), heads.KNOWN_IDS[4:7]
    sampling = {"logit_bias": dict.fromkeys(allowed.tolist(), 100), "raw_logprobs": True}
    prompts = [heads.PROMPT[start:] for start in range(0, 35, 7)]
    requests = [
        test_nibble.request(n, {"prompt_ids": prompt}, sampling=sampling)
        for n, prompt in enumerate(prompts)
    ]
    settings = {"device": device, "dtype": dtype, "draft": str(head), "draft_quantize": quantize}
    with local_shard(target, **settings, **THREE_DRAFTS) as shard, test_nibble.Stream(shard) as own:
        own.run(*requests)
        accepted = shard.metric("shard_accepted_draft_tokens_total")
        assert 0 < accepted < shard.metric("shard_draft_tokens_total")
    for n, prompt in enumerate(prompts):
        ids, found = zip(*((token.id, token.logprob) for token in own.tokens(n)), strict=True)
        logits = reference(torch.tensor([[*prompt, *ids[:-1]]])).logits[0, len(prompt) - 1 :]
        logprobs = logits.log_softmax(-1)
        chosen, best = logprobs[range(24), ids].tolist(), logprobs[:, allowed].amax(1).tolist()
        assert_logprobs_close(found, chosen, dtype)
        assert chosen == pytest.approx(best, abs=LIMITS[dtype][1])  # but for near ties
