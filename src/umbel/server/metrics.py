"""What /metrics reports."""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator

from prometheus_client import Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector, CollectorRegistry

import umbel

_RATE_SECONDS = 10
_FIRST_TOKEN_BUCKETS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120


class Metrics:
    """For the event loop's thread only."""

    def __init__(self, model: "umbel.LanguageModel") -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_EngineCollector(model))
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"umbel_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"umbel_{name}", meaning, registry=registry)

        self.in_progress = gauge("requests_in_progress", "Requests that count against the queue.")
        self._requests = counter("requests", "Requests that have ended.", "path", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached_tokens = counter("cached_prompt_tokens", "Those found in the prefix cache.")
        self._generated = counter("generated_tokens", "Tokens of completions, end tokens included.")
        self._first_token = Histogram(
            "umbel_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self._recent: deque[list[int]] = deque(maxlen=_RATE_SECONDS + 1)  # [second, tokens]
        meaning = f"Generated over the last {_RATE_SECONDS} seconds."
        gauge("tokens_per_second", meaning).set_function(self._rate)

    async def watch(
        self, stream: "umbel.AsyncStream", started: float
    ) -> AsyncIterator[list[umbel.Event]]:
        """The stream's batches of events, counted."""
        first = True
        async for events in stream.batches():
            now = time.monotonic()
            if first:
                self._first_token.observe(now - started)
                first = False
            kept = (event for event in events if event.index is not None)
            tokens = sum(len(event.tokens) + (event.end_token is not None) for event in kept)
            self._generated.inc(tokens)
            if not self._recent or self._recent[-1][0] != int(now):
                self._recent.append([int(now), 0])
            self._recent[-1][1] += tokens
            yield events

    def count_prompts(self, generations: Iterable[umbel.Generation]) -> None:
        for generation in generations:
            self._prompt_tokens.inc(len(generation.prompt_tokens))
            self._cached_tokens.inc(generation.cached_tokens)

    def count_request(self, path: str, status: int) -> None:
        self._requests.labels(path, status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _rate(self) -> float:
        now = time.monotonic()
        since = int(now) - _RATE_SECONDS
        return sum(tokens for second, tokens in self._recent if second >= since) / (now - since)


class _EngineCollector(Collector):
    def __init__(self, model: "umbel.LanguageModel") -> None:
        self._model = model

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self._model.statistics()
        prompts = {"running": now.running, "waiting": now.waiting}
        pages = {"held": now.held_pages, "cached": now.cached_pages, "free": now.free_pages}
        for name, meaning, states in (
            ("umbel_queue_prompts", "Prompts in the engine.", prompts),
            ("umbel_cache_pages", f"Pages of the KV cache, {now.page_size} tokens each.", pages),
        ):
            family = GaugeMetricFamily(name, meaning, labels=["state"])
            for state, count in states.items():
                family.add_metric([state], count)
            yield family
