"""Draft models change no answer, and their cache is right whatever happens to a request.

Two oracles tell the second. A model that drafts for itself must never be wrong. A head must guess
what it does when it is given the same tokens afresh.
"""

import operator
import random
import re
from contextlib import closing, contextmanager
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

from shard.checkpoint import open_checkpoint
from shard.decoding import Grammar, GrammarKind
from shard.errors import BudgetError
from shard.kernels.batch import PADDING_ROW
from shard.memory import Purpose, Wanted, forecast
from tests.engine.harness import FOLDER, TEXT, Router, settings_for
from tests.engine.test_adapters import ADAPTED, SPEC
from tests.engine.test_windows import MODELS, ON_GPU, assert_right
from tests.models.toys import make_toy
from tests.support import heads
from tests.support.checkpoints import CHECKPOINTS, LIMITS
from tests.support.devices import on_each_device

pytestmark = pytest.mark.slow

ITSELF = str(CHECKPOINTS / FOLDER)
CRAMPED = {"max_kv_tokens": 112, "max_batch_size": 3, "max_prefill_tokens": 24, "overlap": True}
SAMPLED = {"temperature": 1.3, "top_p": 0.9, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    heads.write_target(folder)
    return str(folder)


@contextmanager
def serving(**settings):
    router = Router(**{"max_batch_size": 4, "step_tokens": 72} | settings)
    with closing(router.engine):
        router.warmup()
        yield router


def traffic(router, sampling=None):
    """Prompts that part at a block's end and within one, in two waves, of more than the pool holds.

    Returns each whole text.
    """
    prompts = [TEXT[:50], TEXT[:32] + TEXT[90:99], TEXT[:1], TEXT[:33], TEXT[60:120], TEXT[:50]]
    requests = [
        router.request(prompt, 26, sampling=sampling and sampling | {"seed": index})
        for index, prompt in enumerate(prompts)
    ]
    router.stream(*requests[:4])
    router.stream(*requests[4:])
    turn = router.request(prompts[5] + router.ids(requests[5]) + TEXT[:3], 8)
    router.stream(turn)
    return [each.prompt + router.ids(each) for each in (*requests, turn)]


def choose_in_turn(router, counts=(3, 0, 1, 3, 0, 0, 0, 1, 0, 0, 3)):
    """Drafting goes off and on, and changes its number."""
    turns = cycle(counts)

    def choose(requests, room, far_behind):
        return count if (count := next(turns)) <= room else 0

    router.engine.scheduler.drafting._policy.choose = choose


def assert_never_wrong(router):
    assert router.metric("accepted_draft_tokens_total") == router.metric("draft_tokens_total") > 0


@pytest.mark.parametrize("sampling", [None, SAMPLED], ids=["greedy", "sampled"])
def test_a_model_that_drafts_for_itself_is_never_wrong(sampling):
    with serving() as plain, serving(draft=ITSELF, speculate=3, host_kv=2**20, **CRAMPED) as router:
        choose_in_turn(router)
        assert traffic(router, sampling) == traffic(plain, sampling)
        assert_never_wrong(router)
        assert router.metric("preemptions_total") and router.metric("prefix_hit_tokens_total")


@pytest.mark.parametrize("family", [*MODELS, "qwen3_moe", "gpt2"])
def test_nor_is_it_with_windows_with_experts_or_on_the_general_path(tmp_path, family):
    sizes = {"max_position_embeddings": 256, "vocab_size": 480, **MODELS.get(family, {})}
    folder = str(heads.add_tokenizer(make_toy(tmp_path, family, **sizes).folder))
    with serving(model=folder, draft=folder, overlap=True, max_prefill_tokens=64) as router:
        router.stream(router.request(TEXT + TEXT[:40], 30))
        assert_never_wrong(router)


def test_a_smaller_model_reads_no_prompt_until_it_drafts_and_no_prefix_twice():
    steps = []
    with serving(draft=ITSELF, broadcast=steps.append) as router:
        for new in (1, 9, 9):
            router.stream(router.request(TEXT[:70], new))
    read = [(chunk.start, chunk.end) for step in steps[1:] for chunk in step.catch_up]
    assert read == [(0, 70), (64, 70)]


@pytest.mark.parametrize("vocabulary", [448, 512])
def test_a_smaller_model_may_have_other_sizes_and_fewer_positions(tmp_path, vocabulary):
    toy = make_toy(tmp_path, "gpt2", vocab_size=vocabulary, max_position_embeddings=40)
    with serving(draft=str(heads.add_tokenizer(toy.folder)), speculate=3, overlap=True) as router:
        request = router.request([*TEXT[:20], 479], 30)
        router.stream(request)
        router.assert_right(request)
        assert 0 < router.metric("draft_tokens_total") <= 3 * 16


@on_each_device
def test_a_quantized_draft_beside_an_adapter_a_grammar_and_alternatives(device, dtype):
    settings = {"draft": ITSELF, "draft_quantize": "int4", "adapter_memory": 2**21}
    digits = {"grammar": Grammar(GrammarKind.REGEX, "[0-9]{40}")}
    with serving(**settings, device=device, dtype=dtype, overlap=device == "cpu") as router:
        router.engine.adapters.load(1, SPEC)
        adapted = router.request(ADAPTED["prompt_ids"], 24, adapter=1)
        guided = router.request(TEXT[:9], 5, sampling=digits)
        ranked = router.request(TEXT[:30], 24, sampling={"top_n": 3}, prompt_logprobs=True)
        router.stream(adapted, guided, ranked)
        assert router.ids(adapted) == ADAPTED["greedy_ids"]
        assert router.finish_of(guided).text.isdigit()
        router.assert_right(ranked, 1e-3 if device == "cpu" else LIMITS[dtype][0])
        assert router.finish_of(ranked).accepted_drafts


def overhear(router, texts):
    """Note a head's guesses. Then have them replaced by some right ones, as its own hardly are."""
    drafter, rng, heard = router.runner._stepper._drafter, random.Random(0), []
    draft = drafter.draft

    def cheat(history, rows, positions, count):
        guesses = draft(history, rows, positions, count)
        for row, position, own in zip(rows.tolist(), positions.tolist(), guesses, strict=True):
            if row != PADDING_ROW:
                tokens = history[row, : position + 1].tolist()
                heard.append((tokens, own.tolist()))
                sequels = [text[len(tokens) :] for text in texts if text[: len(tokens)] == tokens]
                right = max(sequels, default=[])[: rng.randint(0, count)]
                own[: len(right)] = torch.tensor(right)
        return guesses

    drafter.draft = cheat
    return heard


@pytest.fixture(scope="module")
def texts(target):
    with serving(model=target) as plain:
        return traffic(plain)


@pytest.mark.parametrize("kind", ["eagle3", "dflash-windowed"])
def test_a_head_guesses_in_any_company_what_it_does_alone(target, texts, tmp_path, kind):
    head = str(heads.write_head(tmp_path, kind))
    with serving(model=target, draft=head, speculate=3, host_kv=2**20, **CRAMPED) as router:
        choose_in_turn(router)
        heard = overhear(router, texts)
        assert traffic(router) == texts
        for metric in ("preemptions", "prefix_hit_tokens", "accepted_draft_tokens"):
            assert router.metric(f"{metric}_total")
    assert_guessed_as_alone(heard[::2], target, head)


def assert_guessed_as_alone(heard, target, head):
    alone = heads.load(open_checkpoint(target), head)
    for tokens, guesses in heard:
        assert guesses == heads.guess(alone, tokens, len(guesses))[0]


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_resting_head_follows_many_steps_in_a_pass_and_misses_none(target, tmp_path, kind):
    head, passes = str(heads.write_head(tmp_path, kind)), []
    with serving(model=target, draft=head, step_tokens=24, overlap=True) as router:
        choose_in_turn(router, [0] * 15 + [3] * 2)
        heard, drafter = overhear(router, []), router.runner._stepper._drafter
        follow = drafter.follow
        drafter.follow = lambda *arguments: (passes.append(len(arguments[1])), follow(*arguments))
        router.stream(*(router.request(TEXT[n : 2 * n], 19) for n in (3, 4, 5)))
    # The prompts, 15 steps of 4 rows in passes that are padded in turn, and two steps with drafts.
    assert passes[:6] == [12, 24, 24, 16, 16, 16]
    assert len(heard) == 6
    assert_guessed_as_alone(heard, target, head)


@pytest.mark.parametrize("kind", ["model", "eagle3", "dflash"])
def test_a_hybrid_samples_the_same_with_any_draft(target, tmp_path, kind):
    sizes = {"hidden_size": heads.WIDTH, "vocab_size": 480, "num_hidden_layers": 3}
    model = str(heads.add_tokenizer(make_toy(tmp_path / "target", "qwen3_5_text", **sizes).folder))
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "aux_hidden_state_layer_ids": [0, 1, 2]}
    draft = target
    if kind != "model":
        draft = str(heads.write_head(tmp_path / "head", kind, num_target_layers=3, **taps))

    def answers(router):
        sampling = SAMPLED | {"temperature": 0.3}  # or any two models would agree on the noise
        requests = [router.request(TEXT[:n], 24, sampling=sampling | {"seed": n}) for n in (3, 20)]
        router.stream(*requests)
        logprobs = [token.logprob for each in requests for token in router.tokens(each)]
        return [each.prompt + router.ids(each) for each in requests], logprobs

    with serving(model=model) as plain, serving(model=model, draft=draft, speculate=3) as router:
        texts, logprobs = answers(plain)
        choose_in_turn(router)
        overhear(router, texts)
        assert answers(router) == (texts, pytest.approx(logprobs, abs=1e-4))
        assert (
            0 < router.metric("accepted_draft_tokens_total") < router.metric("draft_tokens_total")
        )


def test_a_draft_whose_logits_are_not_finite_costs_only_its_guesses():
    with serving(draft=ITSELF, speculate=3) as router:
        router.engine._call(lambda: router.runner.model.draft.norm.weight.fill_(torch.nan))
        request = router.request(TEXT[:20], 6)
        router.stream(request)
        router.assert_right(request)
        assert router.metric("draft_tokens_total") > router.metric("accepted_draft_tokens_total")


@pytest.mark.parametrize("family", ["gemma3_text", "gptj", "gpt_neox", "qwen3_5_text"])
def test_the_taps_are_transformers_hidden_states_in_any_family(tmp_path, family):
    sizes = {"hidden_size": heads.WIDTH, "vocab_size": 480, "num_hidden_layers": 3}
    kinds = {"layer_types": MODELS[family]["layer_types"][:3]} if family in MODELS else {}
    toy = make_toy(tmp_path / "target", family, **sizes, **kinds)
    head = heads.write_head(tmp_path / "head", "eagle3", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    model = str(heads.add_tokenizer(toy.folder))
    with serving(model=model, draft=str(head), cpu_offload=2**30) as router:
        router.stream(router.request(TEXT[:20], 1))
        states = toy.reference(torch.tensor([TEXT[:20]]), output_hidden_states=True).hidden_states
        taps = router.runner.model.draft.taps.read(20)
        torch.testing.assert_close(taps, torch.cat(states[:3], -1)[0], atol=1e-4, rtol=1e-4)


def draft_of(kind, target, folder):
    return target if kind == "itself" else str(heads.write_head(folder, kind))


def guesses_and_answers(router):
    """What the history holds beyond an answer are the guesses that were wrong."""
    requests = [router.request(TEXT[:n], 10, sampling={"top_n": n % 2}) for n in (20, 7)]
    for request in requests:
        router.run(request)
    router.settle()
    history = router.runner._stepper._tables.tokens
    return history[0, :40].tolist(), [router.ids(request) for request in requests]


@pytest.mark.parametrize("kind", ["itself", "eagle3", "dflash"])
def test_a_step_with_drafts_can_be_a_graph(target, tmp_path, kind):
    settings = {"model": target, "draft": draft_of(kind, target, tmp_path), "speculate": 3}
    with serving(**settings, max_batch_size=1, step_tokens=32) as router:
        eager = guesses_and_answers(router)
    with serving(**settings, max_batch_size=1, step_tokens=32) as router:
        router.capture_graphs()
        assert guesses_and_answers(router) == eager


@on_each_device
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_resting_head_follows_in_graphs_as_it_does_without(target, tmp_path, kind, device, dtype):
    settings = {"model": target, "draft": draft_of(kind, target, tmp_path), "speculate": 3}
    settings |= {"max_batch_size": 1, "step_tokens": 32, "device": device, "dtype": dtype}

    def cache_of_head(graphs):
        with serving(**settings, cuda_graphs=graphs) as router, torch.inference_mode():
            if graphs and device == "cpu":
                router.capture_graphs()
            stepper = router.runner._stepper
            assert bool(stepper._backlog._passes._graphs) == graphs
            cache = stepper._drafter._cache.storage.zero_()
            choose_in_turn(router, [0] * 5 + [3] + [0] * 35 + [3])
            router.stream(router.request(TEXT[:9], 52))
            router.settle()
            return cache.cpu()

    eager = cache_of_head(graphs=False)
    assert eager.any()
    torch.testing.assert_close(cache_of_head(graphs=True), eager)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("kind", ["itself", "eagle3", "dflash-windowed"])
def test_on_a_gpu(target, tmp_path, kind, adaptive, dtype):
    settings = {"model": target, "draft": draft_of(kind, target, tmp_path), "speculate": 3}
    with serving(**settings, **ON_GPU | {"dtype": dtype}, adaptive_drafts=adaptive) as router:
        assert_close_to_the_cpu(router, target, kind)


@on_each_device
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "qwen3_5_text"])
def test_windows_experts_and_states_keep_their_answers_when_preempted(
    tmp_path, family, device, dtype
):
    """A 4-bit copy drafts, and is often right. No draft may have recurrent layers of its own."""
    sizes = {"max_position_embeddings": 256, "vocab_size": 480}
    toy = make_toy(tmp_path / "target", family, **sizes, **MODELS.get(family, {}))
    draft = make_toy(tmp_path / "draft", "llama", **sizes) if family == "qwen3_5_text" else toy
    model, draft = (str(heads.add_tokenizer(each.folder)) for each in (toy, draft))
    settings = {"model": model, "draft": draft, "draft_quantize": "int4", "speculate": 3}
    sampling = {"temperature": 3.0, "raw_logprobs": True}  # any two models share much of the noise
    with serving(
        **settings, **CRAMPED | {"overlap": device == "cpu"}, device=device, dtype=dtype
    ) as router:
        requests = [
            router.request(TEXT[n : n + 30], 40, sampling=sampling | {"seed": n}) for n in range(3)
        ]
        router.stream(*requests)
        for request in requests:
            assert_right(router, toy, request, on_gpu=LIMITS[dtype][0])
        accepted = router.metric("accepted_draft_tokens_total")
        assert 0 < accepted < router.metric("draft_tokens_total")
        assert router.metric("preemptions_total")


@on_each_device
def test_a_seeded_sample_is_the_same_but_for_rounding(device, dtype):
    def texts(**draft):
        with serving(device=device, dtype=dtype, **draft) as router:
            sampled = [router.request(TEXT[:9], 8, sampling=SAMPLED | {"seed": n}) for n in seeds]
            router.stream(*sampled)
            assert bool(router.metric("accepted_draft_tokens_total")) == bool(draft)
            return [tuple(router.ids(each)) for each in sampled]

    seeds = range(20)
    plain, drafted = texts(), texts(draft=ITSELF, draft_quantize="int4", speculate=3)
    assert len(set(plain)) > 10
    assert sum(map(operator.eq, plain, drafted)) >= (20 if device == "cpu" else 17)


def test_the_check_for_a_gpu_passes_here(target):
    with serving(model=target, draft=target, adaptive_drafts=True, overlap=True) as router:
        assert_close_to_the_cpu(router, target, "itself")


def assert_close_to_the_cpu(router, target, kind):
    request = router.request(heads.PROMPT, 40)
    router.stream(request)
    with serving(model=target) as plain:
        scored = plain.request(heads.PROMPT + router.ids(request), 1, prompt_logprobs=True)
        plain.stream(scored)
    expected = [token.logprob for token in plain.generations[scored.id][0].prompt_tokens[-40:]]
    found = [token.logprob for token in router.tokens(request)]
    tolerance = 0.2 if router.settings.dtype == "bfloat16" else 0.04
    assert found == pytest.approx(expected, abs=tolerance)
    checked = router.metric("draft_tokens_total")
    assert checked and (
        kind != "itself" or router.metric("accepted_draft_tokens_total") > checked / 2
    )


@pytest.mark.parametrize("kind", ["itself", "eagle3", "dflash"])
def test_the_plan_counts_a_drafts_weights_and_cache(target, tmp_path, kind):
    draft = draft_of(kind, target, tmp_path)
    with serving(model=target, draft=draft) as router:
        plan, own = router.engine.plan, router.runner._stepper
        assert (
            plan.bytes[Purpose.KV] == own._cache.storage.nbytes + own._drafter._cache.storage.nbytes
        )
    stored = sum(each.nbytes for each in load_file(f"{draft}/model.safetensors").values())
    assert stored < plan.bytes[Purpose.DRAFT_WEIGHTS] < 1.5 * stored
    for flags, weights in (({}, 0), ({"draft": draft}, plan.bytes[Purpose.DRAFT_WEIGHTS])):
        settings = settings_for(model=target, **flags)
        sizes = forecast(settings).share.fixed(settings)
        assert sizes[Purpose.WEIGHTS] == plan.bytes[Purpose.WEIGHTS]
        assert sizes[Purpose.DRAFT_WEIGHTS] == weights


def test_a_budget_too_small_for_the_draft_says_so():
    def plan(**flags):
        return forecast(settings_for(max_kv_tokens=256, **flags)).plan(Wanted())

    with pytest.raises(BudgetError) as refusal:
        plan(max_memory=2**20)
    enough = int(re.search(r"--max-memory (\d+)MiB", str(refusal.value))[1]) * 2**20
    with pytest.raises(BudgetError, match=r"(?s)draft_weights.*leaving out --draft"):
        plan(max_memory=enough, draft=ITSELF)
