"""A request inside the engine: how far its steps have got, and the answer so far."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from shard.adapters import Binding
from shard.decoding import Detokenizer, FinishReason, Matcher, Vocabulary
from shard.engine.block_manager import BlockTable
from shard.engine.types import Fault, FaultKind, Finish, Generation, Request, Token
from shard.runner import NO_ADAPTER, Outcome, Ranking

Output = tuple["Sequence", Generation]
Deliver = Callable[[list[Output]], None]
"""Takes what one step gave a caller's requests. It runs in the loop, so it must not wait."""


class Sequence:
    """Only the engine's thread changes a sequence. Its caller may read it."""

    def __init__(
        self, request: Request, prompt: list[int], vocabulary: Vocabulary, deliver: Deliver
    ) -> None:
        self.request, self.prompt, self.deliver = request, prompt, deliver
        self.arrived_at = time.perf_counter()
        self.max_length = len(prompt) + request.stopping.max_new_tokens
        self.refusal: Fault | None = None  # found before the engine saw it
        self.grammar: Future[Matcher] | None = None
        self.adapter_slot = NO_ADAPTER
        self.awaits_adapter = False
        self._vocabulary = vocabulary

        # Its place on the device, which it loses when it is preempted.
        self.row: int | None = None
        self.table = BlockTable()
        self.to_prefill = 0  # known tokens that no step has taken yet
        self.snapshots_due: list[int] = []  # the positions among those at which to save its state
        self.undrafted_from: int | None = None  # the first position that a draft model may lack
        self.started_at: float | None = None  # when it first got one
        self.preemptions = 0

        # Steps that choose a token for it.
        self.steps = 0  # launched
        self.in_flight = 0  # launched, but not read
        self.drafts_in_flight = 0  # in those
        self.max_steps: float = math.inf  # how far its caller lets it run for now
        self.allowed_at = self.arrived_at

        # Its answer.
        self.detokenizer = Detokenizer(vocabulary, request.stopping)
        self.cached_tokens = 0
        self.prompt_scores: list[tuple[float, Ranking]] = []  # of the second token onwards
        self.ending: FinishReason | Fault | None = None
        self.aborted = False

    @property
    def tokens(self) -> list[int]:
        """All that the host knows. The device is `in_flight` steps further."""
        return self.prompt + self.detokenizer.tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.detokenizer.tokens)

    @property
    def longest(self) -> int:
        """Its length once the steps in flight have run, if every draft in them is right."""
        return self.length + self.in_flight + self.drafts_in_flight

    @property
    def ended(self) -> bool:
        return self.ending is not None or self.aborted

    @property
    def paused(self) -> bool:
        """Whether it waits for its caller to take the tokens that it has."""
        return self.steps >= self.max_steps

    @property
    def decoding(self) -> bool:
        return self.row is not None and not self.to_prefill

    @property
    def pending(self) -> bool:
        """Whether it waits for its adapter or its grammar, and so cannot be scheduled yet."""
        return self.awaits_adapter or (self.grammar is not None and not self.grammar.done())

    @property
    def scoring(self) -> bool:
        """Whether it wants prompt logprobs, and has not reported them."""
        return self.request.prompt_logprobs and not self.detokenizer.tokens

    def use(self, adapter: Binding | None) -> None:
        """Keys and values depend on the adapter's weights, so only its users may share them."""
        self.adapter_slot = adapter.slot if adapter else NO_ADAPTER
        self.awaits_adapter = False
        self.table.namespace = repr(
            (adapter and adapter.fingerprint, self.request.cache_salt)
        ).encode()

    def accept(self, outcome: Outcome, first: int, count: int) -> Generation:
        """Take `count` tokens from entry `first` of a step's outcome, or fewer if one ends it."""
        generation = self._new_generation()
        if self.scoring:
            self._report_prompt(generation)
        for entry in range(first, first + count):
            token, logprob = outcome.tokens[entry], outcome.logprobs[entry]
            if logprob != logprob:
                generation.prompt_tokens = generation.prompt_top_tokens = None
                return self._end(
                    generation, Fault(FaultKind.NAN, "the model's logits are not finite")
                )
            if generation.top_tokens is not None:
                generation.top_tokens.append(self._alternatives(*outcome.top[entry]))
            text, special, reason = self.detokenizer.push(token)
            generation.tokens.append(Token(token, logprob, text, special))
            if reason is not None:
                return self._end(generation, reason)
            if self.grammar is not None:
                self.grammar.result().defer(token)
        return generation

    def fail(self, fault: Fault) -> Generation:
        """End the request outside any step."""
        return self._end(self._new_generation(), fault)

    def _new_generation(self) -> Generation:
        generation = Generation(self.request.id, [], [] if self.request.sampling.top_n else None)
        if not self.detokenizer.tokens:
            generation.prompt_length = len(self.prompt)
            generation.cached_tokens = self.cached_tokens
        return generation

    def _report_prompt(self, generation: Generation) -> None:
        scores, text, n = self.prompt_scores, self._vocabulary.text, self.request.prompt_top_n
        logprobs = [math.nan, *(logprob for logprob, _ in scores)]
        generation.prompt_tokens = self._spell(self.prompt, logprobs, text)
        if n:
            tops = (self._spell(ids[:n], values[:n], text) for _, (ids, values) in scores)
            generation.prompt_top_tokens = [[], *tops]

    def _alternatives(self, tokens: list[int], logprobs: list[float]) -> list[Token]:
        if self.request.streamed_alternatives:
            spelled = self._spell(tokens, logprobs, self.detokenizer.preview)
            return spelled[: self.request.sampling.top_n]
        return self._spell(tokens, logprobs, self._vocabulary.text)

    def _spell(
        self, tokens: list[int], logprobs: list[float], text: Callable[[int], str]
    ) -> list[Token]:
        special = self._vocabulary.special_ids
        pairs = zip(tokens, logprobs, strict=True)
        return [Token(token, logprob, text(token), token in special) for token, logprob in pairs]

    def _end(self, generation: Generation, reason: FinishReason | Fault) -> Generation:
        self.ending = reason
        sampling, generated = self.request.sampling, len(self.detokenizer.tokens)
        generation.finish = Finish(
            reason=reason,
            text=self.detokenizer.text(),
            generated_tokens=generated,
            seed=sampling.seed if sampling.samples else None,
            accepted_drafts=max(0, generated - (self.steps - self.in_flight)),
        )
        return generation
