"""What `/metrics` reports."""

from collections.abc import Iterator

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from logitsmith.server.runtime.loop import EngineLoop
from logitsmith.server.runtime.memory import Memory

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, loop: EngineLoop, memory: Memory) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(loop, memory))
        ProcessCollector(registry=registry)
        self._requests = Counter("logitsmith_requests", "Requests, by how they ended.", ["status"], registry=registry)
        self._first_token = self._histogram("first_token", "From a request's arrival to its first token.")
        self._duration = self._histogram("request", "From arrival to the end, for requests that succeed.")

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def ended(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        if status == 200:
            self._duration.observe(seconds)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"logitsmith_{name}_seconds", description, buckets=_SECONDS, registry=self._registry)


class _EngineCollector(Collector):
    """Reads the engine's own counts when scraped, so a step pays nothing for them."""

    def __init__(self, loop: EngineLoop, memory: Memory) -> None:
        self._loop, self._memory = loop, memory
        self._start = loop.engine.counts()  # the warm-up's tokens are no client's

    def collect(self) -> Iterator[Metric]:
        engine = self._loop.engine
        counts = engine.counts()
        for name, description, value in (
            ("sequences_running", "Sequences in the batch.", counts.running),
            ("sequences_waiting", "Sequences that are queued, preempted or being prepared.", counts.waiting),
            ("sequences_unwritten", "Finished choices whose reply is not yet written.", self._loop.unwritten),
            ("request_memory_bytes", "The memory that is counted against requests.", self._memory.used),
            ("sampler_slots", "Slots held in the sampler.", len(engine.sampler)),
            ("queue_usage_ratio", "Of the batch and queue together; 1 gives 429.", self._queue_usage()),
            ("kv_cache_usage_ratio", "The share of the KV cache in use.", counts.cache_usage),
        ):
            yield GaugeMetricFamily(f"logitsmith_{name}", description, value)
        for name, description in (
            ("prompt_tokens", "Prompt tokens taken in."),
            ("generated_tokens", "Tokens generated, also those that a search threw away."),
            ("preemptions", "Sequences that gave way when the KV cache was full."),
            ("draft_tokens", "Draft tokens offered to the model."),
            ("accepted_draft_tokens", "Draft tokens that were kept."),
        ):
            total = getattr(counts, name) - getattr(self._start, name)
            yield CounterMetricFamily(f"logitsmith_{name}", description, total)
        if (telemetry := engine.sampler.telemetry) is not None:
            yield CounterMetricFamily("logitsmith_telemetry_lost_records", "Records not stored.", telemetry.lost)

    def _queue_usage(self) -> float:
        return min(self._loop.load / self._loop.capacity, 1.0)
