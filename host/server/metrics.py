"""A runtime's Prometheus metrics, counted from its events."""

from datetime import datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from greenroom.actors import Message, TurnResult, Usage
from greenroom.actors import events as ev
from greenroom.bus import GAP, Attachment, Event, GreenroomError, Log, Subscription
from greenroom.kernel import Restarted
from greenroom.runtime import Runtime

log = Log("greenroom.server")

_TURN_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 1800)
_SYNC_SECONDS = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
_BUFFER = 1_000_000


class Metrics:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._events: Subscription | None = None
        self._started_at: dict[str | None, tuple[str | None, datetime]] = {}
        self._registry = into = CollectorRegistry()
        self._awake = Gauge("greenroom_sessions_awake", "Sessions in memory.", registry=into)
        self._lag = Gauge(
            "greenroom_subscriber_lag",
            "Events that wait for a subscriber; with no name, for the slowest live one.",
            ["name"],
            registry=into,
        )
        self._held = Gauge(
            "greenroom_subscriber_held", "Sessions behind a failed event.", ["name"], registry=into
        )
        self._parked = Gauge(
            "greenroom_subscriber_parked", "Events set aside.", ["name"], registry=into
        )
        self._turn_seconds = Histogram(
            "greenroom_turn_seconds",
            "From the start of a turn to its end.",
            buckets=_TURN_SECONDS,
            registry=into,
        )
        self._sync_seconds = Histogram(
            "greenroom_sync_seconds",
            "One commit of the store.",
            buckets=_SYNC_SECONDS,
            registry=into,
        )
        self._turns = Counter("greenroom_turns", "Turns ended.", ["status"], registry=into)
        self._calls = Counter("greenroom_tool_calls", "Calls ended.", ["outcome"], registry=into)
        self._restarts = Counter("greenroom_restarts", "Restarts of any actor.", registry=into)
        self._tokens = Counter("greenroom_tokens", "Tokens used.", ["model", "kind"], registry=into)
        self._cost = Counter("greenroom_cost_dollars", "Known cost.", ["model"], registry=into)

    async def start(self) -> None:
        """Begin to count, unless that has been done. Counting ends with the runtime."""
        if self._events is None:
            self._events = self._runtime.bus.subscribe("**", buffer=_BUFFER)
            self._attachment = Attachment(await self._events.__aenter__(), self._count)
            earlier = self._runtime.journal.on_sync

            def on_sync(seconds: float) -> None:
                self._sync_seconds.observe(seconds)
                if earlier:
                    earlier(seconds)

            self._runtime.journal.on_sync = on_sync

    async def render(self) -> str:
        bus = self._runtime.bus
        try:
            named = await bus.named()
        except GreenroomError as error:  # the other metrics matter most when the store is failing
            log.warning("lag not measured", error=str(error))
            named = []
        self._awake.set(self._runtime.awake)
        for gauge in (self._lag, self._held, self._parked):
            gauge.clear()
        live = (each.lag for each in bus.subscriptions() if each.name is None)
        self._lag.labels("").set(max(live, default=0))
        for each in named:
            self._lag.labels(each.name).set(each.lag)
            self._held.labels(each.name).set(each.held)
            self._parked.labels(each.name).set(each.parked)
        return generate_latest(self._registry).decode()

    def _count(self, event: Event) -> None:
        topic, data = event.topic, event.data
        if topic == ev.TurnStarted.topic:
            self._started_at[event.session_id] = (event.turn_id, event.at)
        elif topic == ev.TurnResumed.topic:  # its clock runs on, unless another process began it
            self._started_at.setdefault(event.session_id, (event.turn_id, event.at))
        elif topic == TurnResult.topic:
            self._turns.labels(data.status).inc()
            turn_id, started = self._started_at.get(event.session_id, (None, event.at))
            if turn_id == event.turn_id:  # a queued turn can be cancelled before it starts
                del self._started_at[event.session_id]
                self._turn_seconds.observe((event.at - started).total_seconds())
        elif topic == Message.topic and data.usage and event.turn_id:
            self._spend(data.model, data.usage)
        elif topic == ev.ContextCompacted.topic and data.usage:
            self._spend(data.summary.model, data.usage)
        elif topic == ev.ToolFinished.topic:
            self._calls.labels(data.outcome).inc()
        elif topic == Restarted.topic:
            self._restarts.inc()
        elif topic == ev.Deleted.topic:
            self._started_at.pop(event.session_id, None)
        elif topic == GAP:
            self._started_at.clear()

    def _spend(self, model: str | None, usage: Usage) -> None:
        self._tokens.labels(model or "", "prompt").inc(usage.prompt_tokens)
        self._tokens.labels(model or "", "completion").inc(usage.completion_tokens)
        self._cost.labels(model or "").inc(usage.cost or 0)
