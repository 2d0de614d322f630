"""Times, lengths and adapters of requests, under the names that vLLM's dashboards look for."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, Metric

from router_client.front._answers import Answer, Choice
from router_client.front._catalog import Catalog
from router_client.front._intake import Intake
from router_client.front.metrics import _SECONDS, FrontMetrics, _gauge
from router_client.router import Router

_STEP_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1, 5)
_LENGTHS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_REASONS = ("stop", "length", "abort")


class RequestMetrics(FrontMetrics):
    """Adds to the gauges of load what can only be had by following each request."""

    def __init__(self, router: Router, model: str, catalog: Catalog, intake: Intake) -> None:
        super().__init__(router, model)
        self._catalog, self._intake = catalog, intake
        self._open: set[Answer] = set()
        registry = self.registry

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, ["model_name"], registry=registry).labels(model)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            labels = ["model_name"]
            family = Histogram(f"vllm:{name}", meaning, labels, buckets=buckets, registry=registry)
            return family.labels(model)

        self._ends = Counter(
            "vllm:request_success",
            "Choices, by how they ended.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        for reason in _REASONS:
            self._ends.labels(model, reason)
        self._wait = histogram("time_to_first_token_seconds", "From arrival to it.", _SECONDS)
        self._queue = histogram("request_queue_time_seconds", "Waiting for room.", _SECONDS)
        self._gaps = histogram("inter_token_latency_seconds", "Between tokens.", _STEP_SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to end.", _SECONDS)
        self._prompts = histogram("request_prompt_tokens", "The length of a prompt.", _LENGTHS)
        self._answers = histogram("request_generation_tokens", "The length of a choice.", _LENGTHS)
        self._read = counter("prompt_tokens", "Tokens of prompts.")
        self._written = counter("generation_tokens", "Tokens of answers.")
        self._queries = counter("prefix_cache_queries", "Tokens looked for in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Tokens found there.")

    def note_start(self, answer: Answer) -> None:
        """A request is on its way to the shard."""
        self._open.add(answer)

    def note_first_token(self, choice: Choice, seconds: float) -> None:
        """A choice has begun, so long after its request arrived."""
        self.first_token.observe(seconds)
        self._wait.observe(seconds)
        self._queue.observe(choice.info.queue_seconds)
        self._prompts.observe(length := len(choice.prompt.ids))
        self._read.inc(length)
        self._queries.inc(length)
        self._hits.inc(choice.info.cached_tokens)
        self._written.inc()

    def note_next_token(self, seconds: float) -> None:
        """A choice has a further token, so long after the one before."""
        self._gaps.observe(seconds)
        self._written.inc()

    def note_end(self, answer: Answer, seconds: float | None) -> None:
        """A request is over. It has `seconds` if it was answered in full."""
        self._open.remove(answer)
        if seconds is not None:
            self._latency.observe(seconds)
        for choice in answer.choices:
            reason = choice.finish_reason or "abort"
            self._ends.labels(self._model, reason if reason in _REASONS else "stop").inc()
            if choice.finish_reason:
                self._answers.observe(choice.count)

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        arriving = self._intake.count
        yield _gauge("router_requests_arriving", "Being read or tokenized.", arriving, {})
        meaning = "Times that a request gave up its blocks."
        preemptions = CounterMetricFamily("vllm:num_preemptions", meaning, labels=["model_name"])
        preemptions.add_metric([self._model], self._router.load.preemptions)
        yield preemptions
        adapters = {
            "max_lora": str(len(self._catalog.adapters)),
            "running_lora_adapters": self._adapters_in_use(running=True),
            "waiting_lora_adapters": self._adapters_in_use(running=False),
        }
        yield _gauge("vllm:lora_requests_info", "Adapters in use, and when.", time.time(), adapters)

    def _adapters_in_use(self, *, running: bool) -> str:
        choices = [choice for answer in self._open for choice in answer.choices]
        names = {choice.options.adapter for choice in choices if bool(choice.count) == running}
        return ",".join(sorted(filter(None, names)))
