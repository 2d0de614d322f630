"""Where LoRAX's protocol differs from TGI's, and adapters under both."""

import json
from contextlib import contextmanager

import grpc
import pytest

from nibble_proto import lorax_pb2 as pb
from nibble_proto import tgi_pb2
from shard.config import PreloadedAdapter
from shard.kernels.reference import TorchBackend
from tests.support.checkpoints import CHECKPOINTS, assert_logprobs_close, expected_cases
from tests.support.devices import on_each_device
from tests.support.routers import BLOCK, PROBE_ID, LoraxRouter, TgiRouter, error_of
from tests.support.shards import local_shard

PARROT = expected_cases("lora-adapter", "expected-awq-gemm.json")
BUDGET = 1 << 20


@pytest.fixture(scope="module")
def shard():
    with local_shard(adapter_memory=BUDGET, adapter_root=CHECKPOINTS) as shard:
        yield shard


@pytest.fixture
def lorax(shard):
    with LoraxRouter(shard.socket) as router:
        router.clear()
        router.warmup()
        yield router


def check(answers, cases, dtype="float32"):
    assert [answer.ids for answer in answers] == [case["greedy_ids"] for case in cases]
    actual = [logprob for answer in answers for logprob in answer.logprobs]
    expected = [logprob for case in cases for logprob in case["greedy_logprobs"]]
    assert_logprobs_close(actual, expected, dtype)


def test_start_up(lorax, shard):
    info = lorax.stub.Info(pb.InfoRequest())
    assert info.supports_generation and info.requires_block_allocator and info.chunked_prefill
    assert not (info.supports_embeddings or info.supports_classification or info.requires_padding)
    assert info.block_size == BLOCK and not info.HasField("window_size")
    assert lorax.stub.ServiceDiscovery(pb.ServiceDiscoveryRequest()).urls == [
        f"unix://{shard.socket}"
    ]
    assert lorax.warmup().max_supported_total_tokens == 4096


def test_the_health_prefill(lorax):
    probe = lorax.request({"prompt_ids": [75]}, 1, id=PROBE_ID, blocks=[0], slots=range(BLOCK))
    assert lorax.prefill(probe, batch_id=PROBE_ID) is None
    assert lorax.answers[PROBE_ID].summary.generated_tokens == 1


def test_embed_and_classify_are_unimplemented(lorax):
    assert error_of(lorax.stub.Embed, pb.EmbedRequest()).code() == grpc.StatusCode.UNIMPLEMENTED
    assert (
        error_of(lorax.stub.Classify, pb.ClassifyRequest()).code() == grpc.StatusCode.UNIMPLEMENTED
    )


def test_token_ids_or_text_and_the_prompts_length_once(lorax, cases):
    answers = lorax.run(
        lorax.request(cases[0], temperature=0, prefill_logprobs=True),
        lorax.request(cases[1], tokenized_inputs={}, inputs=cases[1]["prompt"]),
        lorax.request(cases[2], chunk_len=20),
    )
    check(answers, cases)
    for answer, case in zip(answers, cases, strict=True):
        lengths = [generation.prefill_tokens_length for generation in answer.generations]
        assert lengths == [len(case["prompt_ids"])] + [0] * 23
        assert answer.summary.text == case["greedy_text"] and not answer.summary.HasField("seed")
    prompt = answers[0].generations[0].prefill_tokens
    assert_logprobs_close(prompt.logprobs[1:], cases[0]["prompt_logprobs"][1:])


def test_the_shard_truncates(lorax, cases):
    (answer,) = lorax.run(lorax.request(cases[2], 1, truncate=7, prefill_logprobs=True))
    assert answer.generations[0].prefill_tokens.ids == cases[2]["prompt_ids"][-7:]


def test_alternatives_and_the_presence_penalty(lorax, cases):
    def logprobs(penalty):
        request = lorax.request(cases[2], 1, return_k_alternatives=10**6, presence_penalty=penalty)
        (top,) = lorax.run(request)[0].generations[0].next_tokens.alternative_tokens
        assert len(top.ids) == len(top.texts) == 480
        assert list(top.logprobs) == sorted(top.logprobs, reverse=True)
        return dict(zip(top.ids, top.logprobs, strict=True))

    plain, penalised, seen = logprobs(0), logprobs(1.5), set(cases[2]["prompt_ids"])
    shifts = [penalised[id] - plain[id] + 1.5 * (id in seen) for id in plain]
    assert max(shifts) - min(shifts) < 1e-3


def test_the_least_repetition_penalty_repeats_and_does_not_overflow(lorax, cases):
    (answer,) = lorax.run(lorax.request(cases[2], 8, repetition_penalty=1e-45, ignore_eos=True))
    assert len(answer.ids) == 8 and set(answer.ids) <= set(cases[2]["prompt_ids"])


def test_a_schema_is_enforced_and_a_bad_one_ends_alone(lorax, cases):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    good, bad, off = lorax.run(
        *(lorax.request(cases[0], 60, schema=text) for text in (json.dumps(schema), "{", ""))
    )
    assert json.loads(good.summary.text) in ({"ok": True}, {"ok": False})
    assert bad.summary.text == ""
    assert off.ids[:24] == cases[0]["greedy_ids"]


def test_a_decode_of_no_batches_succeeds(lorax):
    assert lorax.decode() is None and not lorax.response.generations


def test_after_a_failed_prefill_no_running_request_is_reported_again(lorax, cases, monkeypatch):
    running = lorax.prefill(lorax.request(cases[0]))
    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "attend", None)
        error_of(lorax.prefill, lorax.request(cases[1]))
    assert error_of(lorax.decode, running).code() == grpc.StatusCode.NOT_FOUND


def test_the_base_model_goes_through_the_adapter_calls(lorax, cases):
    assert lorax.load(0, "__base_model__", source="HUB") == 0
    lorax.offload(0)
    lorax.offload(12345)
    check(lorax.run(lorax.request(cases[0])), cases[:1])


@on_each_device
def test_an_adapter_shares_a_batch_with_the_base_and_survives_a_reload(cases, device, dtype):
    with (
        local_shard(adapter_memory=BUDGET, device=device, dtype=dtype) as shard,
        LoraxRouter(shard.socket) as lorax,
    ):
        lorax.warmup()
        for index in (7, 2**32 - 1):
            cost = lorax.load(index, CHECKPOINTS / "lora-adapter")
            assert shard.metric("shard_loaded_adapters") == 1
            assert shard.metric("shard_adapter_used_bytes") == pytest.approx(
                cost * BUDGET, rel=0.01
            )
            adapted = [lorax.request(case, adapter_index=index) for case in PARROT]
            check(lorax.run(*adapted, *map(lorax.request, cases)), PARROT + cases, dtype)

            lorax.offload(index)
            assert shard.metric("shard_loaded_adapters") == 0
            assert shard.metric("shard_adapter_used_bytes") == 0
            check(lorax.run(lorax.request(PARROT[0], adapter_index=index)), PARROT[:1], dtype)
        assert lorax.run(lorax.request(cases[0], adapter_index=8))[0].summary.text == ""


@pytest.mark.parametrize(
    "merge",
    [
        {"weights": [0.25, 0.75]},
        {"merge_strategy": "TIES", "density": 1, "majority_sign_method": "FREQUENCY"},
    ],
)
def test_an_adapter_merged_with_itself_is_unchanged(lorax, merge):
    lorax.load(1, "lora-adapter", "lora-adapter", **merge)
    check(lorax.run(lorax.request(PARROT[0], adapter_index=1)), PARROT[:1])


@pytest.mark.parametrize(
    ("id", "fields", "cause"),
    [
        ("{missing}", {}, "{missing}"),
        ("../support", {}, "--adapter-root"),
        ("lora-adapter", {"source": "PBASE"}, "pbase"),
        ("lora-adapter", {"source": 9}, "AdapterSource"),
        ("lora-adapter", {"merge_strategy": 9}, "MergeStrategy"),
    ],
)
def test_a_bad_adapter_fails_its_call(lorax, id, fields, cause):
    error = error_of(lorax.load, 3, id, **fields)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and cause in error.details()


@contextmanager
def _shard_in(folder, **fields):
    with (
        local_shard(adapter_memory=BUDGET, uds_path=folder / "shard", **fields) as shard,
        LoraxRouter(shard.socket) as lorax,
    ):
        yield shard, lorax


def test_a_restarted_shard_has_the_adapters_that_the_router_loaded(tmp_path_factory, logs):
    folder, parrot = tmp_path_factory.mktemp("s"), CHECKPOINTS / "lora-adapter"
    (gone := folder / "gone").symlink_to(parrot)
    with _shard_in(folder) as (_, lorax):
        lorax.warmup()
        lorax.load(1, gone)
        lorax.load(2, parrot, parrot, weights=[0.25, 0.75])
        lorax.load(3, parrot)
        lorax.offload(3)
        adapter = {"adapter_parameters": {"adapter_ids": [str(parrot)]}, "adapter_source": "LOCAL"}
        lorax.stub.LoadAdapter(
            pb.LoadAdapterRequest(adapter_index=4, api_token="sesame", **adapter)
        )
    gone.unlink()
    assert "sesame" not in (folder / "shard-0.adapters").read_text()

    with _shard_in(folder) as (shard, lorax):
        assert shard.metric("shard_loaded_adapters") == 2
        assert any("Adapter 1 of the previous shard is lost" in line for line in logs)
        requests = [lorax.request(PARROT[0], adapter_index=index) for index in (2, 4)]
        check(lorax.run(*requests), PARROT[:1] * 2)
        lorax.warmup()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("record", ["", "[]", '{"model": "another", "adapters": [[1, {}]]}'])
def test_a_list_of_adapters_that_is_damaged_or_another_models_is_ignored(tmp_path_factory, record):
    folder = tmp_path_factory.mktemp("s")
    (folder / "shard-0.adapters").write_text(record)
    with _shard_in(folder) as (shard, lorax):
        assert shard.metric("shard_loaded_adapters") == 0
        lorax.load(1, CHECKPOINTS / "lora-adapter")
    assert "lora-adapter" in (folder / "shard-0.adapters").read_text()


def test_a_preloaded_adapter_serves_both_routers(cases):
    parrot = PreloadedAdapter("parrot", str(CHECKPOINTS / "lora-adapter"))
    with local_shard(adapters=(parrot,)) as shard:
        with LoraxRouter(shard.socket) as lorax:
            (listed,) = lorax.stub.Info(pb.InfoRequest()).preloaded_adapters
            assert (listed.adapter_index, listed.adapter_parameters.adapter_ids) == (1, ["parrot"])
            assert lorax.load(1, "parrot", source=listed.adapter_source) == 0
            check(lorax.run(lorax.request(PARROT[0], adapter_index=1)), PARROT[:1])
        with TgiRouter(shard.socket) as tgi:
            assert tgi.stub.Info(tgi_pb2.InfoRequest()).use_prefix_caching
            answers = tgi.run(tgi.request(PARROT[0], adapter_id="parrot"), tgi.request(cases[0]))
            check(answers, [PARROT[0], cases[0]])
            longest = max(PARROT, key=lambda case: len(case["prompt_ids"]))
            tgi.run(tgi.request(longest))  # the base model's keys, for the same tokens
            for cached in (0, len(longest["prompt_ids"]) // 16 * 16):
                hits = shard.metric("shard_prefix_hit_tokens_total")
                check(tgi.run(tgi.request(longest, adapter_id="parrot")), [longest])
                assert shard.metric("shard_prefix_hit_tokens_total") == hits + cached
