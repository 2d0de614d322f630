"""The steps that a GPU replays as graphs, replayed on the CPU."""

import warnings
from concurrent import futures
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaModel

from shard.decoding import Grammar, GrammarKind
from shard.models import registry
from shard.runner import graphs, stepper
from shard.runner.graphs import prepare_graphs
from tests.checkpoint.folders import log_lines
from tests.engine.harness import CASES, TEXT, looping_text
from tests.models.harness import skip_without_fp8
from tests.support.devices import on_each_device

DIGITS = Grammar(GrammarKind.REGEX, r"\d{40}")


@pytest.mark.slow
@pytest.mark.parametrize(("speculate", "general"), [(0, False), (3, False), (3, True)])
def test_replayed_steps_serve_a_batch_that_changes(own_router, monkeypatch, speculate, general):
    if general:
        monkeypatch.setattr(registry, "_FAMILIES", {})
    sizes = {"max_batch_size": 2, "step_tokens": 64, "max_prefill_tokens": 24}
    router = own_router(**sizes, overlap=True, speculate=speculate)
    router.warmup()
    router.capture_graphs()
    plain = router.request(looping_text()[:38], 14)
    ranked = router.request(TEXT[:9], 4, sampling={"top_n": 3})
    guided = router.request(TEXT[:5], 3, sampling={"grammar": DIGITS})
    router.stream(plain, ranked, guided)
    router.assert_right(plain)
    router.assert_right(ranked)
    assert router.finish_of(guided).text.isdigit()
    assert bool(router.metric("draft_tokens_total")) == bool(speculate)


@pytest.mark.slow
@on_each_device
def test_masks_and_alternatives_are_the_same_from_a_graph(own_router, device, dtype):
    def answer(*options):
        requests = [router.request(TEXT[at:9], 5, sampling=each) for at, each in enumerate(options)]
        sequences = router.engine.prepare(requests, router._receive)
        futures.wait(each.grammar for each in sequences if each.grammar)  # so all start together
        router.engine.add(sequences)
        router.wait(*requests)
        return [
            (generation.tokens, generation.top_tokens)
            for request in requests
            for generation in router.generations[request.id]
        ]

    def count(*arguments):
        graphed.append(graph := graph_for(*arguments))
        return graph

    sizes = {"max_batch_size": 4, "step_tokens": 32, "prefix_caching": False}
    router = own_router(device=device, dtype=dtype, **sizes, overlap=device == "cpu")
    router.warmup()
    if device == "cpu":
        router.capture_graphs()
    finisher, graphed = router.runner._stepper._finisher, []
    graph_for, sampled = finisher._graph_for, {"do_sample": True, "top_p": 0.9, "seed": 3}
    for options, has_graph in [
        (({}, {"top_n": 20}, {"top_n": 2, **sampled}), True),
        (({"grammar": DIGITS, **sampled}, {}, {"grammar": DIGITS}), True),
        (({"top_n": 21},), False),
        (({"grammar": DIGITS, "top_n": 2},), False),
        (({"grammar": DIGITS}, {"watermark": True}), False),
    ]:
        finisher._graph_for = lambda *_: None
        eager = answer(*options)
        finisher._graph_for = count
        assert answer(*options) == eager and any(graphed) == has_graph
        graphed.clear()


@pytest.mark.slow
@on_each_device
def test_with_fp8_activations_longer_prompts_are_graphs_too(own_router, device, dtype):
    if device == "cuda":
        skip_without_fp8("cuda:0")

    def first_logprobs():
        requests = [router.request((TEXT * 2)[at : at + 170], 1) for at in range(4)]
        router.stream(*requests)
        return [router.tokens(request)[0].logprob for request in requests]

    def note(frame, parts):
        frames.append(frame.tokens)
        return replay(frame, parts)

    sizes = {"max_batch_size": 4, "step_tokens": 772, "max_kv_tokens": 1024}
    settings = {"quantize": "int4", "activations": "fp8", "prefix_caching": False}
    router = own_router(device=device, dtype=dtype, **sizes, **settings, overlap=device == "cpu")
    router.warmup()
    own, frames = router.runner._stepper._prefiller._passes, []
    own._inputs, prepared = {}, own._inputs
    eager = first_logprobs()
    own._inputs, replay, own.run = prepared, own.run, note
    if device == "cpu":
        router.capture_graphs()
    assert first_logprobs() == pytest.approx(eager, abs=0.05)
    assert frames == [768] and own._graphs.keys() == own._inputs.keys()


def in_long_passes(monkeypatch, action):
    """Put Llama on the general path, with a branch that the trial's few tokens do not take."""
    forward = LlamaModel.forward

    def changed(self, input_ids, **options):
        if input_ids.shape[1] > 16:
            action(input_ids)
        return forward(self, input_ids, **options)

    monkeypatch.setattr(registry, "_FAMILIES", {})
    monkeypatch.setattr(LlamaModel, "forward", changed)


@pytest.mark.parametrize("waits", [False, True])
def test_warmup_captures_nothing_if_torch_reports_a_wait(own_router, monkeypatch, waits):
    modes, captures = ["default"], []

    def report(_):
        if waits and modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def prepare(function, keys, *, capture, pool=None):
        captures.append(capture)
        return prepare_graphs(function, keys, capture=False)

    in_long_passes(monkeypatch, report)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    for module in (stepper, graphs):
        monkeypatch.setattr(module, "prepare_graphs", prepare)
    router = own_router(max_batch_size=1, step_tokens=32, overlap=True)
    router.runner.settings = replace(router.settings, cuda_graphs=True)
    with log_lines("WARNING") as lines:
        router.warmup()
    assert any(captures) != waits and modes[-1] == "default"
    assert any("test_graphs.py" in line for line in lines) == waits


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_the_general_path_on_a_gpu_with_and_without_a_wait(own_router, monkeypatch, waits):
    in_long_passes(monkeypatch, lambda ids: waits and ids.max().item())
    router = own_router(device="cuda", dtype="float16", max_batch_size=4)
    router.warmup()
    assert bool(router.runner._stepper._graphs) != waits
    request = router.request(CASES[0]["prompt_ids"], len(CASES[0]["greedy_ids"]))
    router.stream(request)
    assert router.ids(request) == CASES[0]["greedy_ids"]
