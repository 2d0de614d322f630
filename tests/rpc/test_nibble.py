"""nibble.v1, through the raw stubs."""

import queue
from collections import defaultdict
from contextlib import ExitStack

import grpc
import pytest

from nibble_proto import nibble_pb2 as pb
from nibble_proto import nibble_pb2_grpc
from shard.config import PreloadedAdapter
from shard.rpc import nibble
from tests.support.checkpoints import CHECKPOINTS, assert_logprobs_close, expected_cases
from tests.support.routers import error_of
from tests.support.shards import local_shard, wait_until


class Stream:
    def __init__(self, shard):
        self.channel = grpc.insecure_channel(f"unix:{shard.socket}")
        self.stub = nibble_pb2_grpc.ShardStub(self.channel)
        self._messages = queue.SimpleQueue()
        self.call = self.stub.Generate(iter(self._messages.get, None))
        self.generations = defaultdict(list)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end()
        self.channel.close()

    def send(self, *requests, aborts=()):
        self._messages.put(pb.GenerateRequest(requests=requests, aborts=aborts))

    def end(self):
        self._messages.put(None)

    def read(self):
        for generation in next(self.call).generations:
            self.generations[generation.request_id].append(generation)

    def run(self, *requests):
        self.send(*requests)
        for each in requests:
            self.generations[each.id] = []
        while not all(self.ended(each.id) for each in requests):
            self.read()

    def ended(self, id_):
        return any(each.HasField("end") for each in self.generations[id_])

    def tokens(self, id_):
        return [token for each in self.generations[id_] for token in each.tokens]

    def check(self, id_, case, dtype="float32"):
        tokens = self.tokens(id_)
        assert [token.id for token in tokens] == case["greedy_ids"]
        assert "".join(token.text for token in tokens) == case["greedy_text"]
        assert_logprobs_close([token.logprob for token in tokens], case["greedy_logprobs"], dtype)


def request(id_, case, new_tokens=24, *, stopping=None, **fields):
    prompt = {} if "text" in fields else {"token_ids": {"ids": case["prompt_ids"]}}
    stopping = {"max_new_tokens": new_tokens, **(stopping or {})}
    return pb.Request(id=id_, stopping=stopping, **prompt | fields)


def endless(id_, case):
    return request(id_, case, None, stopping={"ignore_eos": True})


@pytest.fixture
def stream(shard):
    with Stream(shard) as stream:
        yield stream
    wait_until(lambda: shard.metric("shard_kv_cache_usage_ratio") == 0)


def test_text_and_ids_give_the_expected_answers(stream, cases):
    texts = [request(n, c, text=c["prompt"], add_special_tokens=True) for n, c in enumerate(cases)]
    stream.run(*texts, *(request(10 + n, case) for n, case in enumerate(cases)))
    for n, case in enumerate(cases):
        for id_ in (n, 10 + n):
            stream.check(id_, case)
            first, *later = stream.generations[id_]
            assert first.prompt.length == len(case["prompt_ids"])
            assert not any(each.HasField("prompt") for each in later)
            assert later[-1].finish == pb.Finish(reason="REASON_LENGTH", generated_tokens=24)
    assert stream.generations[12][0].prompt.cached_tokens == len(cases[2]["prompt_ids"]) // 16 * 16


def test_a_prompt_reports_its_logprobs_and_alternatives(stream, cases):
    case = cases[-1]
    stream.run(request(1, case, 1, prompt_logprobs=0), request(2, case, 1, prompt_logprobs=3))
    for id_, width in ((1, 0), (2, 3)):
        first, *tokens = stream.generations[id_][0].prompt.tokens
        assert [token.id for token in (first, *tokens)] == case["prompt_ids"]
        assert_logprobs_close([token.logprob for token in tokens], case["prompt_logprobs"][1:])
        assert {len(token.top) for token in tokens} == {width}


def test_sampling_options_reach_the_sampler(stream, cases):
    case, first = cases[0], cases[0]["greedy_ids"][0]
    hot = {"temperature": 9.0, "seed": 4}
    options = [
        {"logit_bias": {77: 100}},
        hot,
        hot,
        {"temperature": 9.0},
        *({**hot, **cut} for cut in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0})),
        {"regex": "[0-9]{30}"},
        {"lark": 'start: "zzzzzzzzzzzzzzzzzzzzzzzzzzzzzz"'},
        {**hot, "top_k": 1, "raw_logprobs": True, "top_tokens": 2},
    ]
    stream.run(*(request(n, case, 6, sampling=each) for n, each in enumerate(options)))
    ids = [[token.id for token in stream.tokens(n)] for n in range(len(options))]
    texts = ["".join(token.text for token in stream.tokens(n)) for n in range(len(options))]
    assert ids[0] == [77] * 6
    assert ids[1] == ids[2] != ids[3]
    assert ids[4] == ids[5] == ids[6] == case["greedy_ids"][:6]
    assert texts[7].isdigit() and set(texts[8]) == {"z"}
    raw = stream.tokens(9)
    assert_logprobs_close([token.logprob for token in raw], case["greedy_logprobs"][:6])
    assert (len(raw[0].top), raw[0].top[0].id) == (2, first)

    drawn = stream.generations[3][-1].finish.seed
    stream.run(request(20, case, 6, sampling={"temperature": 9.0, "seed": drawn}))
    assert [token.id for token in stream.tokens(20)] == ids[3]


def test_each_way_to_stop(stream, cases):
    case, third = cases[0], cases[0]["greedy_ids"][2]
    stream.run(
        request(0, case, 3, stopping={"stop_token_ids": [third]}),
        request(1, case, stopping={"stop_strings": [case["greedy_text"][:9]]}),
        request(2, case, 5, stopping={"stop_token_ids": [third], "min_tokens": 5}),
    )
    reasons = [pb.Finish.Reason.Name(stream.generations[n][-1].finish.reason) for n in range(3)]
    assert reasons == ["REASON_EOS_TOKEN", "REASON_STOP_SEQUENCE", "REASON_LENGTH"]


BAD = {
    "options": ({"sampling": {"temperature": -1}}, "temperature"),
    "prompt": ({"text": ""}, "no tokens"),
    "length": ({"stopping": {"max_new_tokens": 2**32 - 1}}, "over the limit"),
    "grammar": ({"sampling": {"json_schema": "{"}}, "JSON schema"),
    "adapter": ({"adapter": "nobody"}, "nobody"),
}


def test_a_bad_request_gets_an_error_of_its_own():
    case = expected_cases("base-bf16")[0]
    parrot = PreloadedAdapter("parrot", str(CHECKPOINTS / "lora-adapter"))
    with local_shard("base-bf16", adapters=(parrot,)) as shard, Stream(shard) as stream:
        info = stream.stub.Info(pb.InfoRequest())
        assert (info.model, info.adapters) == (str(CHECKPOINTS / "base-bf16"), ["parrot"])
        bad = [request(n, case, **fields) for n, (fields, _) in enumerate(BAD.values())]
        adapted = expected_cases("lora-adapter")[0]
        stream.run(*bad, request(98, case), request(99, adapted, adapter="parrot"))
    stream.check(98, case)
    stream.check(99, adapted)
    for n, (code, (_, words)) in enumerate(BAD.items()):
        (generation,) = stream.generations[n]
        assert (generation.error.kind, generation.error.code) == (
            pb.Error.KIND_INVALID_REQUEST,
            code,
        )
        assert words in generation.error.message and not generation.tokens


def test_a_failed_step_is_our_error_and_the_stream_goes_on(stream, cases, monkeypatch):
    with monkeypatch.context() as patch:
        stream.run(request(0, cases[0], 1))
        patch.setattr("shard.kernels.reference.TorchBackend.attend", lambda *_: 1 / 0)
        stream.run(request(1, cases[0]))
    error = stream.generations[1][0].error
    assert (error.kind, error.code) == (pb.Error.KIND_INTERNAL, "step")
    stream.run(request(1, cases[0]))
    stream.check(1, cases[0])


def test_an_abort_and_a_hang_up_free_the_blocks(shard, stream, cases):
    stream.send(endless(1, cases[0]), endless(2, cases[1]))
    stream.read()
    stream.send(aborts=[1, 404])
    wait_until(lambda: shard.metric("shard_running_requests") <= 1)
    stream.call.cancel()
    wait_until(lambda: shard.metric("shard_running_requests") == 0)
    assert not stream.ended(1)


def test_closing_the_sending_side_lets_requests_finish(stream, cases):
    stream.send(request(1, cases[0]))
    stream.end()
    with pytest.raises(StopIteration):
        while True:
            stream.read()
    stream.check(1, cases[0])


def test_an_id_that_is_in_use_fails_the_call(stream, cases):
    stream.send(endless(1, cases[0]), endless(1, cases[0]))
    error = error_of(stream.read)
    assert (error.code(), error.details()) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        "Request id 1 is in use.",
    )


def test_a_reader_that_falls_behind_pauses_only_its_own_requests(shard, stream, cases, monkeypatch):
    monkeypatch.setattr(nibble, "_WINDOW", 8)
    slow = nibble._Stream(shard.engine)  # gRPC would buffer megabytes before it stopped sending
    before = shard.metric("shard_generated_tokens_total")
    slow.read(iter([pb.GenerateRequest(requests=[request(1, cases[0])])]))
    stream.run(request(1, cases[1]))
    stream.check(1, cases[1])
    assert shard.metric("shard_generated_tokens_total") == before + 24 + 8
    ids = [t.id for response in slow.responses() for g in response.generations for t in g.tokens]
    assert ids == cases[0]["greedy_ids"]


def test_a_draining_shard_finishes_its_requests_and_refuses_a_new_stream(cases):
    with local_shard() as shard, Stream(shard) as old, Stream(shard) as new:
        old.send(request(1, cases[0]))
        old.read()
        shard.engine.drain(0)
        new.run(request(1, cases[0]))
        assert new.generations[1][0].error.kind == pb.Error.KIND_UNAVAILABLE
        assert shard.engine.drain(240)
        while not old.ended(1):
            old.read()
        old.check(1, cases[0])


def test_streams_cannot_take_all_the_threads_of_the_server(cases, monkeypatch):
    monkeypatch.setattr(nibble, "MAX_STREAMS", 2)
    with local_shard() as shard, ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(Stream(shard)).run(request(1, cases[0], 1))
        assert "2 streams" in error_of(streams.enter_context(Stream(shard)).read).details()
