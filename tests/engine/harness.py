"""Engines on a toy model, a minimal router to call them, and transformers to check them."""

import functools
import threading
from collections import defaultdict
from dataclasses import replace
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

from shard.config import Settings
from shard.decoding import SamplingOptions, StopOptions
from shard.engine import Engine, Request
from shard.memory import Wanted
from shard.metrics import Metrics
from shard.rpc.batches import Batches, Newcomer
from shard.runner import ModelRunner, finisher, graphs, load_runner, stepper
from tests.support.checkpoints import CHECKPOINTS, expected_cases
from tests.support.graphs import capture

FOLDER = "base-bf16"
CASES = expected_cases(FOLDER)
TEXT = CASES[2]["prompt_ids"]  # 140 tokens that the toy model finds natural
POOL = 4096
PROBE = Request(2**64 - 1, "liveness", StopOptions(1), add_special_tokens=False, truncate=1)


class OverlappingRunner(ModelRunner):
    """Makes the engine treat the CPU as it does a GPU: launch ahead first, and wait afterwards."""

    asynchronous = True


def settings_for(**changes):
    defaults = {"device": "cpu", "dtype": "float32", "max_kv_tokens": POOL}
    defaults["adaptive_drafts"] = False  # or the steps would depend on the clock
    return Settings(**{"model": str(CHECKPOINTS / FOLDER), **defaults, **changes})


class Router:
    """Drives an engine by Prefill and Decode, or lets it `stream`, and keeps what comes back."""

    def __init__(self, *, overlap=False, step_tokens=None, broadcast=None, **changes):
        self.settings = settings_for(**({"cuda_graphs": False} if overlap else {}), **changes)
        runner = load_runner(self.settings)
        if overlap:
            runner.__class__ = OverlappingRunner
        if step_tokens:
            runner.planner = ShortSteps(runner.planner, step_tokens)
        self.runner, self.metrics = runner, Metrics()
        self.engine = Engine(runner, self.metrics, broadcast)
        self.batches = Batches(self.engine, self.metrics, self.settings.steps_per_call)
        self._salts, self._arrived = count(), threading.Condition()
        self.reset()

    def reset(self):
        """A new salt makes the prefix cache as good as empty."""
        self.batches.clear()
        self.generations, self.order = defaultdict(list), []
        self._ids, self._salt = count(), str(next(self._salts))

    def warmup(self, *limits):
        return self.engine.warmup(Wanted(*limits))

    def capture_graphs(self):
        """From now on steps are only replayed, by a stand-in that refuses what a capture would."""
        own = self.runner._stepper
        whole = [self.runner.model.backend, own._sampler]
        if not self.settings.draft:
            whole.append(own._drafter)

        def prepare(function, keys, **_):
            return {key: capture(functools.partial(function, key), whole) for key in keys}

        with pytest.MonkeyPatch.context() as patch:
            for module in (stepper, finisher, graphs):
                patch.setattr(module, "prepare_graphs", prepare)
            self.engine._call(lambda: own.prepare(False, capture=True))
        own._decode = own._prefiller._forward = own._finisher._end = None

    def request(self, prompt, new=8, *, stopping=None, sampling=None, **fields):
        stopping = StopOptions(new, **{"ignore_eos": True, **(stopping or {})})
        request = Request(next(self._ids), prompt, stopping, SamplingOptions(**sampling or {}))
        return replace(request, **{"cache_salt": self._salt, **fields})

    def add(self, *requests, **options):
        """Start requests outside any batch. Returns their sequences."""
        sequences = self.engine.prepare(list(requests), self._receive)
        self.engine.add(sequences, **options)
        return sequences

    def wait(self, *requests, tokens=None):
        """Until each has ended, or has so many tokens."""

        def there(request):
            ended = any(each.finish for each in self.generations[request.id])
            return ended or (tokens and len(self.tokens(request)) >= tokens)

        with self._arrived:
            assert self._arrived.wait_for(lambda: all(map(there, requests)), 240)

    def stream(self, *requests):
        self.add(*requests)
        self.wait(*requests)

    def prefill(self, batch_id, requests, cached=None, *, chunked=(), **options):
        newcomers = [Newcomer(request, request in chunked) for request in requests]
        reply = self.batches.prefill(batch_id, newcomers, cached, **options)
        self._keep(reply.generations)
        return reply

    def decode(self, *batch_ids):
        reply = self.batches.decode(list(batch_ids))
        self._keep(reply.generations)
        return reply

    def finish(self, reply):
        while reply.batch is not None:
            reply = self.decode(reply.batch.id)

    def run(self, *requests):
        self.finish(self.prefill(requests[0].id, list(requests)))

    def tokens(self, request):
        return [token for each in self.generations[request.id] for token in each.tokens]

    def ids(self, request):
        return [token.id for token in self.tokens(request)]

    def finish_of(self, request):
        return self.generations[request.id][-1].finish

    def fault_of(self, request):
        """Why a streamed request was cut short, as its kind and its message."""
        fault = self.finish_of(request).fault
        return f"{fault.kind}: {fault}"

    def settle(self):
        """Wait until the engine has seen all that it has been told."""
        self.engine._call(lambda: None)

    def metric(self, name, **labels):
        self.settle()
        value = self.metrics.registry.get_sample_value(f"shard_{name}", labels)
        assert value is not None, f"there is no metric {name} with {labels}"
        return value

    def assert_right(self, request, tolerance=1e-3):
        """The request got all its tokens, each the one that transformers finds likeliest."""
        assert self.finish_of(request).fault is None
        assert len(self.tokens(request)) == request.stopping.max_new_tokens
        assert_greedy(request.prompt[-request.truncate :], self.tokens(request), tolerance)

    def assert_nothing_held(self):
        assert self.metric("running_requests") == 0
        assert self.metric("waiting_requests") == 0
        assert self.metric("kv_cache_usage_ratio") == 0

    def _receive(self, outputs):
        self.engine.release([sequence for sequence, generation in outputs if generation.finish])
        with self._arrived:
            self._keep(generation for _, generation in outputs)
            self._arrived.notify_all()

    def _keep(self, generations):
        for generation in generations:
            earlier = self.generations[generation.request_id]
            assert generation.tokens or generation.finish.fault
            assert not earlier or earlier[-1].finish is None, "a generation came after the last"
            earlier.append(generation)
            self.order.append(generation.request_id)


class ShortSteps:
    """A planner whose forward passes take few tokens, as under a small budget."""

    def __init__(self, planner, tokens):
        self._planner, self._tokens = planner, tokens

    def __getattr__(self, name):
        return getattr(self._planner, name)

    def plan(self, wanted):
        plan = self._planner.plan(wanted)
        return replace(plan, limits=replace(plan.limits, step_tokens=self._tokens))


@functools.cache
def _reference_model():
    return AutoModelForCausalLM.from_pretrained(CHECKPOINTS / FOLDER, dtype=torch.float32)


@torch.inference_mode()
def reference_logprobs(ids):
    """[len(ids), vocabulary]: what transformers expects after each of `ids`."""
    return _reference_model()(torch.tensor([ids])).logits[0].log_softmax(dim=-1)


@functools.cache
def looping_text():
    """The toy model's own greedy text, in which it repeats itself around tokens 25 and 45."""
    ids = TEXT[:2]
    while len(ids) < 80:
        ids = [*ids, int(reference_logprobs(ids)[-1].argmax())]
    return ids


def assert_greedy(prompt, tokens, tolerance=1e-3):
    ids = [token.id for token in tokens]
    logprobs = reference_logprobs([*prompt, *ids[:-1]])[len(prompt) - 1 :]
    chosen = logprobs[range(len(ids)), ids].tolist()
    assert [token.logprob for token in tokens] == pytest.approx(chosen, abs=tolerance)
    assert chosen == pytest.approx(logprobs.amax(dim=1).tolist(), abs=tolerance)
