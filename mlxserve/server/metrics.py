"""The log line and the Prometheus metrics for each finished request. Neither holds any of its text."""

import logging
import time
from collections import deque
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from mlxserve.core.events import Finished, ThinkingReport
from mlxserve.errors import RequestError
from mlxserve.server.pending import Arrival, Encoding
from mlxserve.server.reply import Reply
from mlxserve.server.request_log import client_label
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_RECENT_THOUGHTS = 100
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "mlxserve_requests", "Ended requests", ["model", "outcome"], registry=registry
        )
        self._tokens = Counter("mlxserve_tokens", "Tokens served", ["model", "kind"], registry=registry)
        self._thoughts = Counter(
            "mlxserve_thoughts", "Closed thoughts", ["model", "ended_by"], registry=registry
        )
        self._first_token = Histogram(
            "mlxserve_first_token_seconds",
            "Queue and prefill",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.recent_thoughts: deque[ThinkingReport] = deque(maxlen=_RECENT_THOUGHTS)
        self.prompt_tokens = self.cached_tokens = 0
        self._gauges: dict[str, Gauge] = {}

    def finished(self, reply: Reply, end: Finished) -> None:
        self._count(reply.model, end)
        if end.thinking.ended_by:  # with no budget set, the report gives the room that the token limit leaves
            has_budget = reply.request.thinking.allowance.budget is not None
            self.recent_thoughts.append(end.thinking if has_budget else replace(end.thinking, budget=None))
        label = _label(reply.id, reply.arrival, reply.model)
        log.info("%s: %s", label, _summary(end))
        answered = end.message.content.strip() or end.message.tool_calls or reply.request.is_autocomplete
        if end.usage.completion_tokens and end.reason != "cancelled" and not answered:
            log.warning("%s ended with no answer (finish reason: %s)", label, end.reason)

    def failed(self, reply: Reply, error: RequestError) -> None:
        self._requests.labels(reply.model, "error").inc()
        label = _label(reply.id, reply.arrival, reply.model)
        log.error("%s: %s %s: %s", label, error.status, error.code, error)

    def encoded(self, encoding: Encoding, *, has_failed: bool) -> None:
        """A failure is only counted here. The HTTP layer logs it when it sends the error."""
        model, num_tokens = encoding.model, encoding.num_tokens
        self._requests.labels(model, "error" if has_failed else "encoded").inc()
        if not has_failed:
            self._tokens.labels(model, "encoded").inc(num_tokens)
            label, seconds = (
                _label(encoding.id, encoding.arrival, model),
                time.monotonic() - encoding.arrival.time,
            )
            log.info(
                "%s: texts %d, tokens %d, in %.2f s", label, len(encoding.asked.texts), num_tokens, seconds
            )

    def exposition(self, gauges: dict[str, float]) -> bytes:
        for name, value in gauges.items():
            if name not in self._gauges:
                self._gauges[name] = Gauge(
                    f"mlxserve_{name}", name.replace("_", " "), registry=self._registry
                )
            self._gauges[name].set(value)
        return generate_latest(self._registry)

    def _count(self, model: str, end: Finished) -> None:
        usage = end.usage
        self._requests.labels(model, end.reason).inc()
        for kind, count in (
            ("prompt", usage.prompt_tokens),
            ("cached", usage.cached_tokens),
            ("completion", usage.completion_tokens),
            ("reasoning", end.thinking.tokens),
        ):
            self._tokens.labels(model, kind).inc(count)
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        if end.thinking.ended_by:
            self._thoughts.labels(model, end.thinking.ended_by).inc()
        if usage.completion_tokens:
            self._first_token.labels(model).observe(
                (end.timings["queue_ms"] + end.timings["prompt_ms"]) / 1000
            )


def _label(request_id: str, arrival: Arrival, model: str) -> str:
    return f"{request_id} from {client_label(arrival.client)} for {model}"


def _summary(end: Finished) -> str:
    usage, timings, thinking = end.usage, end.timings, end.thinking
    diverged = 0 < usage.shared_tokens < usage.prompt_tokens - 1
    reuse = f"{usage.cached_tokens} cached" + (f", diverged at {usage.shared_tokens}" if diverged else "")
    parts = [
        f"waited {timings['queue_ms'] / 1000:.2f} s",
        f"prompt {usage.prompt_tokens} ({reuse}) at {timings['prompt_per_second']:.1f} tok/s",
        f"reply {usage.completion_tokens} at {timings['predicted_per_second']:.1f} tok/s",
        f"thinking {thinking.tokens}" + (f" ended by {thinking.ended_by}" if thinking.ended_by else ""),
        f"finish {end.reason}",
        f"total {(timings['queue_ms'] + timings['prompt_ms'] + timings['predicted_ms']) / 1000:.2f} s",
    ]
    if "expert_hit_rate" in timings:
        read = format_bytes(timings["expert_bytes_per_token"])
        parts.append(f"experts {timings['expert_hit_rate']:.0%} cached, {read} read per token")
    return ", ".join(parts)
