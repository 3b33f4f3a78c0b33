"""Collects the Prometheus metrics that `/metrics` reports."""

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from genloop.frontend import ModelHandle
from genloop.results import Result
from genloop.server.admission import AdmissionControl

_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_MONITORING_PATHS = ("/health", "/metrics")


class Metrics:
    """One server's Prometheus counters and gauges."""

    def __init__(self, handle: ModelHandle, admission: AdmissionControl) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"genloop_{name}", text, labels, registry=registry)

        self.responses = counter(
            "http_responses", "Responses, but for those of monitoring.", "status"
        )
        self._answers = counter("answers", "Answers that have ended.", "finish_reason")
        self._tokens = counter("tokens", "Tokens of the answers that have ended.", "kind")
        self._first_token = prometheus.Histogram(
            "genloop_first_token_seconds",
            "Time to the first token.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        workload = handle.workload
        for name, text, read in (
            ("requests_running", "Answers in progress.", lambda: workload().num_running),
            ("requests_waiting", "Requests in the queue.", lambda: workload().num_waiting),
            ("seats_taken", "Uploads, answers and unsent replies.", lambda: admission.slots_in_use),
            ("body_bytes", "Request bodies that are held.", lambda: admission.body_bytes),
            (
                "active_cache_bytes",
                "KV cache of the answers in progress.",
                lambda: workload().active_cache_bytes,
            ),
            (
                "prefix_cache_bytes",
                "KV cache kept for reuse.",
                lambda: workload().prefix_cache_bytes,
            ),
        ):
            prometheus.Gauge(f"genloop_{name}", text, registry=registry).set_function(read)

    def record(self, result: Result | None) -> None:
        """Add a finished completion to the metrics. `result` is None if generation failed."""
        self._answers.labels(result.finish_reason if result else "error").inc()
        if result and result.token_ids:
            self._first_token.observe(result.timings.first_token_s)
            for kind, count in vars(result.usage).items():
                self._tokens.labels(kind.removesuffix("_tokens")).inc(count)

    def render(self) -> tuple[bytes, str]:
        """Return the body and the content type of a response to `/metrics`."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST


class ResponseCounter:
    """ASGI middleware that counts responses by status, including refusals and unknown routes.

    Successful responses on `/health` and `/metrics` are left out, since monitoring polls those.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._responses = app, metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_begun = False

        async def count_and_send(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                if message["status"] != 200 or scope["path"] not in _MONITORING_PATHS:
                    self._responses.labels(message["status"]).inc()
            await send(message)

        try:
            return await self._app(scope, receive, count_and_send)
        except Exception:
            if not has_begun:  # Starlette's outer middleware will send a 500.
                self._responses.labels(500).inc()
            raise
