"""What drafts gain, and what they cost.

    python -m benchmarks.speculation gain MODEL
    python -m benchmarks.speculation acceptance MODEL --draft MODEL [--draft-quantize int4]
    python -m benchmarks.speculation cost REFERENCE_MODEL [--draft SMALLER] [--only WORD] [--toy]

All call the engine in this process, with and without drafts.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.reference_heads import write_dflash, write_eagle3
from benchmarks.reference_model import random_prompt
from shard.config import Settings
from shard.decoding import SamplingOptions, StopOptions
from shard.engine import Engine, Request, Token, load_engine
from shard.memory import Wanted
from shard.metrics import Metrics
from shard.rpc.batches import Batches, Newcomer

PASSAGE = (
    "The ferry leaves the north pier at a quarter past seven, calls at both islands, and is back "
    "before the evening tide. Passengers with bicycles should board first and stay on the lower "
    "deck. In winter the second crossing is cancelled whenever the harbour master raises the red "
    "flag, and tickets are then valid on any day of the following week."
)
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write a short email that asks a colleague to move a meeting to Friday.",
    "Tell me a story about a lighthouse keeper.",
    "What is the difference between a list and a tuple?",
    "Give me three tips for sleeping better.",
    f"Summarise this notice:\n\n{PASSAGE}",
)


@dataclass(frozen=True)
class Load:
    """So many requests at once, each with a random prompt."""

    requests: int = 1
    prompt: int = 512
    answer: int = 256


@dataclass(frozen=True)
class Loads:
    short: Load = Load()
    long: Load = Load(prompt=16384)
    batches: tuple[Load, ...] = (Load(answer=1024), Load(8), Load(32), Load(128))


TOY_LOADS = Loads(Load(1, 16, 4), Load(1, 64, 4), (Load(2, 16, 8),))
"""To see on a CPU that the benchmark runs. Its times mean nothing."""

TARGETS = (
    "Targets for 7 drafts on the 8B shape: at most 1.25 plain steps with n-grams after 16384 "
    "tokens, 1.7 with DFlash after 512, and +5% with any adaptive draft."
)


@dataclass
class Answers:
    tokens: list[list[Token]]  # of each request
    steps: list[int]  # of each request, after its prefill
    seconds: float  # after the prefill

    @property
    def ids(self) -> list[list[int]]:
        return [[token.id for token in tokens] for tokens in self.tokens]

    @property
    def tokens_per_step(self) -> float:
        return sum(len(tokens) - 1 for tokens in self.tokens) / sum(self.steps)


@contextmanager
def serving(settings: Settings) -> Iterator[Engine]:
    gc.collect()  # the last engine's memory
    with closing(load_engine(settings, Metrics())) as engine:
        engine.warmup(Wanted())
        yield engine


def without_drafts(settings: Settings) -> Settings:
    return replace(settings, speculate=0, draft=None, draft_quantize=None)


def answer(engine: Engine, requests: list[Request]) -> Answers:
    batches = Batches(engine, Metrics())
    replies = [batches.prefill(0, [Newcomer(request) for request in requests])]
    started = time.perf_counter()
    while replies[-1].batch is not None:
        replies.append(batches.decode([0]))
    answers = Answers([], [], time.perf_counter() - started)
    for request in requests:
        own = [g for reply in replies for g in reply.generations if g.request_id == request.id]
        assert own[-1].finish is not None and own[-1].finish.fault is None, own[-1].finish
        answers.tokens.append([token for generation in own for token in generation.tokens])
        answers.steps.append(len(own) - 1)
    return answers


def chat(engine: Engine, texts: tuple[str, ...], temperature: float | None = None) -> Answers:
    requests = []
    for index, text in enumerate(texts):
        prompt = engine.checkpoint.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
        options = SamplingOptions(temperature=temperature or 1.0, seed=index)
        requests.append(Request(index, str(prompt), StopOptions(96), options, False))
    return answer(engine, requests)


def gain(settings: Settings) -> None:
    """Tokens per step on a task that copies from its prompt."""
    answers = []
    for each in (without_drafts(settings), settings):
        with serving(each) as engine:
            answers.append(chat(engine, (f"Repeat this text exactly:\n\n{PASSAGE}",)))
    plain, drafted = answers
    print("".join(token.text for token in drafted.tokens[0]))
    print(f"The same {len(plain.tokens[0])} tokens as without drafts: {plain.ids == drafted.ids}")
    print(f"{drafted.tokens_per_step:.2f} tokens per step, with {settings.speculate} drafts")


def acceptance(settings: Settings) -> None:
    """Tokens per step in answers to everyday questions, greedy and sampled."""
    temperatures = (None, 0.8)
    with serving(without_drafts(settings)) as engine:
        plain = [chat(engine, QUESTIONS, each).ids for each in temperatures]
    with serving(settings) as engine:
        for temperature, expected in zip(temperatures, plain, strict=True):
            found = chat(engine, QUESTIONS, temperature)
            same = sum(ours == theirs for ours, theirs in zip(found.ids, expected, strict=True))
            print(
                f"Temperature {temperature or 0}: {found.tokens_per_step:.2f} tokens per step with "
                f"{settings.speculate} drafts, over {sum(map(len, expected))} tokens. "
                f"{same} of {len(expected)} answers are the same as without drafts."
            )


def cost(settings: Settings, loads: Loads, only: str) -> None:
    """What a step costs with each kind of draft, and what a useless one costs where it may rest.

    Random weights make every draft all but useless, and a step's time does not depend on that.
    """
    print(TARGETS)
    with serving(without_drafts(settings)) as plain, tempfile.TemporaryDirectory() as folder:
        for name, drafting in _kinds(settings, Path(folder)):
            if only.lower() in name.lower():
                _fixed_cost(name, plain, drafting, (loads.short, loads.long))
                _adaptive_cost(name, plain, drafting, loads.batches)


def _fixed_cost(name: str, plain: Engine, settings: Settings, loads: tuple[Load, ...]) -> None:
    with serving(settings) as drafting:
        for load in loads:
            without, timing = _timed((plain, drafting), load)
            assert np.allclose(timing.logprobs, without.logprobs, atol=0.1)
            ratio = timing.step / without.step
            print(
                f"{name}, {settings.speculate} drafts after {load.prompt} tokens: "
                f"{ratio:.2f} plain steps of {without.step * 1e3:.3f} ms. "
                f"{_break_even(ratio, settings.speculate)}"
            )


def _adaptive_cost(name: str, plain: Engine, settings: Settings, loads: tuple[Load, ...]) -> None:
    with serving(replace(settings, adaptive_drafts=True)) as drafting:
        for load in loads:
            without, timing = _timed((plain, drafting), load)
            extra = timing.whole / without.whole - 1
            print(f"{name}, adaptive, batch {load.requests}: {extra:+.1%} of the time")


def _kinds(settings: Settings, folder: Path) -> Iterator[tuple[str, Settings]]:
    yield "N-grams", replace(settings, draft=None, draft_quantize=None)
    if settings.draft:
        yield "A smaller model", settings
    for name, write in {"EAGLE-3": write_eagle3, "DFlash": write_dflash}.items():
        head = str(write(folder / name, Path(settings.model)))
        for quantize in (None, "int4"):
            yield (
                f"{name} ({quantize or 'dense'})",
                replace(settings, draft=head, draft_quantize=quantize),
            )


@dataclass(frozen=True)
class _Timing:
    step: float  # seconds
    whole: float  # seconds, with the prefill
    logprobs: list[float]  # of the first two tokens


def _timed(engines: tuple[Engine, ...], load: Load) -> list[_Timing]:
    """For each engine, the median of 3 runs. They take turns, since a card slows as it warms."""
    tokenizer, rng = engines[0].checkpoint.tokenizer.backend_tokenizer, random.Random(0)
    stop = StopOptions(1 + load.answer, ignore_eos=True)
    prompts = [random_prompt(tokenizer, load.prompt, rng) for _ in range(load.requests)]
    requests = [Request(n, prompt, stop) for n, prompt in enumerate(prompts)]
    rounds = [[_time_once(engine, requests) for engine in engines] for _ in range(3)]
    return [
        _Timing(
            statistics.median(run.step for run in runs),
            statistics.median(run.whole for run in runs),
            runs[-1].logprobs,
        )
        for runs in zip(*rounds, strict=True)
    ]


def _time_once(engine: Engine, requests: list[Request]) -> _Timing:
    started = time.perf_counter()
    answers = answer(engine, requests)
    firsts = [token.logprob for token in answers.tokens[0][:2]]
    return _Timing(answers.seconds / max(answers.steps), time.perf_counter() - started, firsts)


def _break_even(tokens: float, drafts: int) -> str:
    """A step must give as many tokens as it costs plain steps."""
    if tokens > 1 + drafts:
        return "It cannot break even."
    chances = np.linspace(0, 1, 1001)
    chance = np.interp(tokens, np.polyval(np.ones(1 + drafts), chances), chances)
    return f"It breaks even if {chance:.0%} of the drafts that follow right ones are right."


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure speculation.")
    parser.add_argument("measure", choices=("gain", "acceptance", "cost"))
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--draft-quantize")
    parser.add_argument("--drafts", type=int, help="7 for cost, and otherwise 3")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--only", default="", help="for cost: the kinds with this in their name")
    parser.add_argument("--toy", action="store_true", help="for cost: tiny loads, as a trial")
    arguments = parser.parse_args()
    timed = arguments.measure == "cost"
    settings = Settings(
        arguments.model,
        dtype=arguments.dtype,
        draft=arguments.draft,
        draft_quantize=arguments.draft_quantize,
        speculate=arguments.drafts or (7 if timed else 3),
        adaptive_drafts=False,
        prefix_caching=False,
        max_batch_size=128 if timed else 8,
        max_kv_tokens=2**17 if timed and not arguments.toy else 4096,
    )
    if timed:
        cost(settings, TOY_LOADS if arguments.toy else Loads(), arguments.only)
    else:
        {"gain": gain, "acceptance": acceptance}[arguments.measure](settings)


if __name__ == "__main__":
    main()
