"""The server's metrics, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kl_llm._llm import LLM

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 300)
_GAUGES = {
    "running": "Answers that are being made.",
    "waiting": "Answers that wait for a row or for pages of the cache.",
    "cache_tokens": "The tokens that the cache can hold.",
    "cache_tokens_in_use": "The tokens' worth of the cache that running answers hold.",
}
_COUNTERS = {
    "prompt_tokens": "The tokens of all prompts.",
    "reused_tokens": "The tokens of prompts that were in the cache already.",
    "generated_tokens": "The tokens of all answers.",
    "preemptions": "The times that an answer gave up its pages, to be resumed later.",
}


class _FromTheScheduler(Collector):
    """Reads the scheduler's statistics whenever the metrics are asked for."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        statistics = self._llm.statistics
        for family, described in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in described.items():
                yield family(f"kl_llm_{name}", text, getattr(statistics, name))


class Metrics:
    """The scheduler's statistics, and the outcomes and times of the requests for answers."""

    def __init__(self, llm: LLM) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_FromTheScheduler(llm))
        self.requests = Counter(
            "kl_llm_requests", "Requests by HTTP status. 499 is a client that left.", ["status"], registry=registry
        )
        self.first_token = Histogram(
            "kl_llm_first_token_seconds", "From a request to its first token.", registry=registry, buckets=_SECONDS
        )
        self.duration = Histogram(
            "kl_llm_request_seconds", "From a request to its last token.", registry=registry, buckets=_SECONDS
        )
