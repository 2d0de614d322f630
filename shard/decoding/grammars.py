"""Grammars as token masks, through llguidance, at a bounded cost to other requests."""

import contextlib
import hashlib
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from weakref import WeakValueDictionary

import llguidance.hf
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from shard.decoding.choices import TokenMask
from shard.decoding.detokenizer import Vocabulary
from shard.decoding.grammar_syntax import translate
from shard.decoding.grammar_trial import Trial, start_matcher
from shard.decoding.options import Grammar, GrammarKind
from shard.errors import RequestError

MAX_GRAMMAR_LENGTH, MAX_REGEX_LENGTH = 512 << 10, 2 << 20
"""Parsing JSON holds the GIL. A regex may be longer, since TGI's router makes huge ones."""

QUICK_SECONDS, MAX_SECONDS = 0.25, 5.0
"""CPU time to compile. A grammar that outlasts the first waits its turn with others that did."""

MASK_SECONDS, MASK_OVERDRAFT = 0.02, 1.0
"""CPU time that each of a request's masks may take, and how far beyond that they may get in all."""

REMEMBERED_GRAMMARS = 4096
_QUICK_LENGTH = 128 << 10
_QUICK_THREADS = 2
_FILL_THREADS = 8
_TIMED_MASKS = 4  # after a slow fill, or a slow mask
_MESSAGE_LENGTH = 400


class Matcher:
    """One request's place in its grammar. `GrammarCompiler.masks` says what may come next."""

    def __init__(self, parser: LLMatcher, original: "Matcher | None" = None) -> None:
        self.parser = parser
        self._original = original  # lives for as long as a copy does
        self.timed = 0  # masks still to be computed apart from the others, to see what they cost
        self.overdraft = 0.0
        self.deferred: int | None = None

    def copy(self) -> "Matcher":
        twin = Matcher(self.parser.deep_copy(), self)
        twin.deferred = self.deferred
        return twin

    def advance(self, token: int) -> None:
        """Move past a token that the last mask allowed."""
        self.defer(token)
        self._consume_deferred()
        if error := self.error():
            raise error

    def defer(self, token: int) -> None:
        """Leave `advance` to the next `masks`, which advances all its matchers in parallel."""
        self._consume_deferred()
        # A finished grammar allows only EOS, over and over for a request that ignores EOS.
        if not self.parser.is_stopped():
            self.deferred = token

    def _consume_deferred(self) -> None:
        if self.deferred is not None:
            self.parser.consume_token(self.deferred)
            self.deferred = None

    def charge(self, seconds: float) -> None:
        """Count the time of one mask."""
        self.overdraft = max(self.overdraft + seconds - MASK_SECONDS, 0)
        self.timed = _TIMED_MASKS if self.overdraft else self.timed - 1

    def error(self) -> RequestError | None:
        if self.parser.is_error():
            reason = _brief(self.parser.get_error())
        elif self.overdraft > MASK_OVERDRAFT:
            reason = f"it keeps taking more than {MASK_SECONDS * 1000:g} ms for a token"
        else:
            return None
        return RequestError(f"the grammar cannot go on: {reason}")


class GrammarCompiler:
    """Compiles grammars on threads of its own, and fills the masks of a step.

    Copies of a matcher share a lexer, which grows with use and which one thread runs at a time. So
    each request compiles its own, and only verdicts are remembered. A slow grammar is copied
    instead, but kept only while a request uses it.
    """

    def __init__(self, vocabulary: Vocabulary, logits_width: int) -> None:
        self._width = max(logits_width, len(vocabulary.tokenizer))
        self._lanes = {
            QUICK_SECONDS: ThreadPoolExecutor(_QUICK_THREADS, thread_name_prefix="grammar"),
            MAX_SECONDS: ThreadPoolExecutor(1, thread_name_prefix="slow-grammar"),
        }
        self._tokenizer = self._lanes[MAX_SECONDS].submit(_index_tokens, vocabulary, self._width)
        added = vocabulary.tokenizer.added_tokens_decoder
        markers = {token: entry.content for token, entry in added.items() if token < self._width}
        self._trials: queue.LifoQueue[Trial] = queue.LifoQueue()
        for _ in range(_QUICK_THREADS + 1):
            self._trials.put(Trial(self._width, markers))
        self._lock = threading.Lock()
        # The lane in which a grammar compiles, or why it is refused.
        self._verdicts: OrderedDict[bytes, float | str] = OrderedDict()
        self._slow_ones: WeakValueDictionary[bytes, Matcher] = WeakValueDictionary()
        self._fill_threads = min(_FILL_THREADS, len(os.sched_getaffinity(0)))
        self._filler = LLExecutor(self._fill_threads)

    def submit(self, grammar: Grammar) -> Future[Matcher]:
        """Start on a fresh matcher. The result is a RequestError if the grammar is refused."""
        result: Future[Matcher] = Future()
        self._enqueue(grammar, QUICK_SECONDS, result)
        return result

    def masks(self, matchers: Sequence[Matcher]) -> list[TokenMask | RequestError]:
        """Return the tokens that may come next for each matcher, or why it cannot go on.

        EOS is one of them only when the text so far matches.
        """
        self._consume_deferred(matchers)
        words = np.empty((len(matchers), -(-self._width // 32)), dtype=np.int32)
        timed = [(index, matcher) for index, matcher in enumerate(matchers) if matcher.timed]
        rest = [(index, matcher) for index, matcher in enumerate(matchers) if not matcher.timed]
        for index, matcher in timed:
            started = time.thread_time()  # a lone mask is filled on this thread
            fill_next_token_bitmask_par(self._filler, [(matcher.parser, index)], words)
            matcher.charge(time.thread_time() - started)
        if rest:
            started = time.perf_counter()
            parsers = [(matcher.parser, index) for index, matcher in rest]
            fill_next_token_bitmask_par(self._filler, parsers, words)
            if time.perf_counter() - started > MASK_SECONDS * max(
                len(rest) / self._fill_threads, 1
            ):
                for _, matcher in rest:
                    matcher.timed = _TIMED_MASKS
        masks = zip(matchers, words.view(np.uint8), strict=True)
        return [matcher.error() or mask for matcher, mask in masks]

    def close(self) -> None:
        """End the threads and their child processes. Results that are still due are cancelled."""
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)
        while not self._trials.empty():
            self._trials.get().close()

    def _consume_deferred(self, matchers: Sequence[Matcher]) -> None:
        if moves := [(m.parser, m.deferred) for m in matchers if m.deferred is not None]:
            self._filler.consume_token_par(moves)
        for matcher in matchers:
            matcher.deferred = None

    def _enqueue(self, grammar: Grammar, seconds: float, result: Future[Matcher]) -> None:
        def relay(job: Future[Matcher | None]) -> None:
            with contextlib.suppress(InvalidStateError):  # the caller has cancelled it
                if job.cancelled():
                    result.cancel()
                elif error := job.exception():
                    result.set_exception(error)
                elif matcher := job.result():
                    result.set_result(matcher)
                else:
                    self._enqueue(grammar, MAX_SECONDS, result)

        def attempt() -> Matcher | None:
            return None if result.cancelled() else self._compile(grammar, seconds)

        if not result.cancelled():
            self._lanes[seconds].submit(attempt).add_done_callback(relay)

    def _compile(self, grammar: Grammar, seconds: float) -> Matcher | None:
        """Return a matcher, or None if the grammar belongs in the slow lane."""
        longest = MAX_REGEX_LENGTH if grammar.kind is GrammarKind.REGEX else MAX_GRAMMAR_LENGTH
        if len(grammar.source) > longest:
            raise RequestError(f"a {grammar.kind.value} may have at most {longest} characters")
        key, quick = hashlib.sha256(repr(grammar).encode()).digest(), seconds < MAX_SECONDS
        with self._lock:
            verdict, original = self._verdicts.get(key), self._slow_ones.get(key)
        if original:
            return original.copy()
        if isinstance(verdict, str):
            raise RequestError(verdict)
        if quick and (verdict == MAX_SECONDS or len(grammar.source) > _QUICK_LENGTH):
            return None
        try:
            matcher = Matcher(self._parse(translate(grammar), None if verdict else seconds))
        except (TimeoutError, ValueError) as error:
            if quick and isinstance(error, TimeoutError):
                return None
            refusal = f"the {grammar.kind.value} cannot be used: {_brief(str(error))}"
            self._remember(key, refusal)
            raise RequestError(refusal) from None
        except OSError as error:
            raise RequestError(f"the grammar compiler failed: {error}") from error
        self._remember(key, seconds)
        if quick:
            return matcher
        with self._lock:
            self._slow_ones[key] = matcher
        return matcher.copy()

    def _parse(self, source: str, trial_seconds: float | None) -> LLMatcher:
        if trial_seconds:
            trial = self._trials.get()
            try:
                if fault := trial.fault(source, trial_seconds):
                    raise ValueError(fault)
            finally:
                self._trials.put(trial)
        parser = start_matcher(self._tokenizer.result(), source)
        if parser.is_error():
            raise ValueError(parser.get_error())
        return parser

    def _remember(self, key: bytes, verdict: float | str) -> None:
        with self._lock:
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > REMEMBERED_GRAMMARS:
                self._verdicts.popitem(last=False)


def _index_tokens(vocabulary: Vocabulary, width: int) -> LLTokenizer:
    return llguidance.hf.from_tokenizer(
        vocabulary.tokenizer,  # type: ignore[arg-type]
        n_vocab=width,
        eos_token=sorted(vocabulary.eos_ids) or None,
    )


def _brief(message: str) -> str:
    """Errors quote the grammar, which may be long. The cause is at one end or the other."""
    message = message.replace("<non-verbose/>", "").replace("NoExtensionBias", "nothing can match")
    message = " ".join(message.split())
    half = _MESSAGE_LENGTH // 2
    return message if len(message) <= _MESSAGE_LENGTH else f"{message[:half]}...{message[-half:]}"
