"""The session's rules under any sequence of commands, late and senseless ones included."""

from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import msgspec
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from greenroom import GreenroomError, Limits, MemoryEntry, Message, Todo, ToolCall, Usage
from greenroom.actors import Restoration, SessionView, Text, ToolResult
from greenroom.actors import events as ev
from greenroom.actors.rules import calls as call_rules
from greenroom.actors.rules import closing, record, turns
from greenroom.actors.rules.decision import CallResult, Decision, Draft, InFlight, decide
from greenroom.actors.rules.listing import Listing
from greenroom.actors.rules.state import SessionState, apply
from greenroom.actors.values.history import memory_size, paired, window
from greenroom.actors.values.messages import SUMMARY
from greenroom.kernel.journal import Codec
from tests.simulation.cast import is_paired

START = datetime(2030, 1, 1, tzinfo=UTC)
LIMITS = Limits(queued_inputs=4, memory_entries=2, metadata_bytes=60)
CODEC = Codec(SessionView.topics)
PATIENT = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))

texts = st.sampled_from(["a", "b", "\u2028\0\r\n🙂"])
usages = st.builds(Usage, st.integers(0, 9), st.integers(0, 9), st.sampled_from([None, 0.25]))
metadata = st.dictionaries(st.sampled_from("klm"), st.sampled_from([None, 1, [1], "x" * 30]))
calls = st.builds(ToolCall, st.sampled_from(["pay", "look"]), st.just({"n": 1}), st.just("same"))
partial_answers = st.builds(Draft, st.just("m"), st.lists(st.builds(Text, texts), max_size=1))
outcomes = st.sampled_from(["ok", "error", "denied", "never_ran", "cancelled", "unknown"])
places = st.integers(0, 3)

changes = st.one_of(
    st.builds(ev.SessionUpdated, title=texts, usage=usages, metadata=metadata),
    st.builds(ev.SessionUpdated, todos=st.tuples(st.builds(Todo, texts))),
    st.builds(MemoryEntry, st.sampled_from("ab"), texts, metadata),
    st.builds(ev.MemoryRemoved, st.sampled_from("ab"), texts),
)
REPORT = Restoration(session_id="s", tasks=0, agents=0, memory_entries=0, warnings=())
holds = st.sampled_from(
    [record.SetArchived(True), closing.Close("/", None, {}, {}), turns.Quarantine("x")]
)
others = st.one_of(
    st.sampled_from(
        [turns.Pause(), turns.Resume(), record.SuggestTitle("t"), record.Record("own.topic", [1])]
    ),
    st.just(record.Create(ev.SessionCreated("again"))),
    st.builds(record.Update, changes),
    st.builds(record.AddMessage, st.just(Message("user", (Text("added"),)))),
    holds,
)


class Rules(RuleBasedStateMachine):
    """`live` is decided on. `replayed` hears only lines, and sleeps in a snapshot at each step."""

    def __init__(self):
        super().__init__()
        self.live, self.replayed = SessionState.blank("s"), SessionState.blank("s")
        self.row = Listing(id="s")
        self.events, self.now = [], START
        self.decide(record.Create(ev.SessionCreated("agent")))
        self.decide(turns.Send(ev.InputAccepted("first")))

    def step_key(self):
        return self.live.turn.after if self.live.turn else ""

    def decide(self, command, in_flight=InFlight()):
        def on(state):
            return decide(Decision(state, self.now, "0a", LIMITS, lambda: in_flight), command)

        before = deepcopy(self.live)
        try:
            events = on(self.live)
        except GreenroomError:
            events = []
        if not events:
            assert self.live == before, "a refusal, or a report that is too late, changes nothing"
            return
        assert on(before) == events, "the same state and command give the same events"
        for event in events:
            assert CODEC.decode(CODEC.encode(event)) == event
            apply(self.replayed, CODEC.decode(CODEC.encode(event)))
            SessionView.fold(self.row, event)
        self.replayed = msgspec.json.decode(msgspec.json.encode(self.replayed), type=SessionState)
        self.events += events

    def of(self, topic):
        return [event for event in self.events if event.topic == topic]

    def messages(self):
        return [event.data for event in self.of("message.added")]

    def call(self, place):
        """One of the latest calls, open or not."""
        made = [call.id for message in self.messages() for call in message.tool_calls]
        return made[-1 - place % len(made)] if made else "none"

    @rule(
        text=texts,
        when_busy=st.sampled_from(["queue", "steer", "interrupt", "reject", "later"]),
        metadata=metadata,
    )
    def send(self, text, when_busy, metadata):
        due = self.now + timedelta(seconds=2) if when_busy == "later" else None
        when_busy = "queue" if due else when_busy
        self.decide(turns.Send(ev.InputAccepted(text, None, metadata, when_busy, due=due)))

    @precondition(lambda self: self.live.turn)
    @rule(calls=st.lists(calls, max_size=3), usage=usages, wasted=usages, late=places)
    def reply(self, calls, usage, wasted, late):
        answers = "m1-0a" if late == 3 else self.step_key()
        self.decide(turns.FinishStep(answers, Draft("m", [Text("x"), *calls], usage, wasted)))

    @precondition(lambda self: self.live.turn and self.live.turn.calls)
    @rule(place=places, outcome=outcomes, child=st.sampled_from([None, "child"]))
    def run_tool(self, place, outcome, child):
        call = self.call(place)
        self.decide(call_rules.StartTool(ev.ToolStarted(call, "pay", {"n": 2}, child)))
        if outcome != "never_ran":
            self.decide(call_rules.FinishTool(CallResult(call, outcome, "x", (), ("ls",), ("f",))))

    @precondition(lambda self: self.live.turn and self.live.turn.calls)
    @rule(place=places, expires_in=st.sampled_from([None, 2]))
    def ask(self, place, expires_in):
        self.decide(call_rules.RequestApproval(self.call(place), {"n": 3}, False, expires_in))

    @precondition(lambda self: self.of("approval.requested"))
    @rule(place=places, approved=st.booleans(), always=st.booleans())
    def resolve(self, place, approved, always):
        answer = ev.ApprovalResolved(self.call(place), approved, always=approved and always)
        self.decide(call_rules.ResolveApproval(answer))

    @rule(place=places, spent=partial_answers, fails=st.booleans())
    def cut_short(self, place, spent, fails):
        ids = [None, *(event.turn_id for event in self.of("input.accepted")[::-1])]
        running = [CallResult(self.call(0), "cancelled", "x")]
        if fails:
            self.decide(turns.FailStep(self.step_key(), "model_error", "x", spent))
        else:
            self.decide(turns.CancelTurn(ids[place % len(ids)]), InFlight(spent, running))

    @rule(place=places, usage=usages)
    def compact(self, place, usage):
        context = self.live.context
        ends = [a.id for a, b in pairwise(context) if b.role != "tool"]
        summary = Message("user", (Text("summary"),), metadata={SUMMARY: True})
        self.decide(
            record.Compact(summary, (["gone", *ends])[-1 - place % (len(ends) + 1)], usage, None)
        )

    @rule(seq=places)
    def hear_from_a_child(self, seq):
        self.decide(record.CountChild(ev.ChildTotal("child", START, seq, Usage(10 * seq))))
        totals = [event.data for event in self.of("session.updated") if event.data.child]
        counted = sum(each.usage.prompt_tokens for each in totals)
        assert counted == max([10 * seq, *(each.child.usage.prompt_tokens for each in totals)])

    @rule(commands=st.lists(others, min_size=1, max_size=3))
    def do_something_else(self, commands):
        for command in commands:
            self.decide(command)

    @rule(seconds=places)
    def carry_on(self, seconds):
        self.now += timedelta(seconds=seconds)
        for command in (turns.Unquarantine(), record.SetArchived(False), closing.Restore(REPORT)):
            self.decide(command)
        self.decide(turns.Resume() if self.live.turn and self.live.turn.paused else turns.Tick())

    @invariant()
    def replay_and_snapshots_give_the_live_state(self):
        assert self.replayed == self.live
        assert self.row == self.live.listing
        assert [event.seq for event in self.events] == list(range(1, len(self.events) + 1))
        assert self.live.context_bytes == sum(map(memory_size, self.live.context))

    @invariant()
    def history_is_paired_but_for_the_open_calls(self):
        open_calls = self.live.turn.calls if self.live.turn else ()
        results = [Message("tool", (ToolResult(call, "", "ok", ""),)) for call in open_calls]
        assert is_paired([*self.messages(), *results])
        assert is_paired([*self.live.context, *results])
        assert self.row.open_calls == len(open_calls)

    @invariant()
    def each_input_waits_or_runs_or_has_ended_once(self):
        row = self.row
        unfinished = [*row.queued, *row.timers, *filter(None, [row.running])]
        finished = [event.turn_id for event in self.of("turn.finished")]
        assert sorted(unfinished + finished) == sorted(
            {e.turn_id for e in self.of("input.accepted")}
        )
        assert row.running or row.quarantined or not row.queued

    @invariant()
    def a_call_starts_once_and_never_while_it_waits_for_approval(self):
        started = [event.data.call_id for event in self.of("tool.started")]
        assert len(started) == len(set(started))
        approved = {e.data.call_id for e in self.of("approval.resolved") if e.data.approved}
        assert {e.data.call_id for e in self.of("approval.requested")} & {*started} <= approved


TestRules = Rules.TestCase
TestRules.settings = settings(PATIENT, max_examples=60, stateful_step_count=40)


@st.composite
def histories(draw):
    """Valid ones: perhaps a summary, and then whole rounds."""
    messages = []
    if draw(st.booleans()):
        messages.append(Message("user", (Text("summary"),), "summary", metadata={SUMMARY: True}))
    rounds = st.tuples(
        st.sampled_from(["user", "assistant"]), st.integers(0, 3), st.integers(0, 99)
    )
    for number, (role, count, size) in enumerate([("user", 0, 1), *draw(st.lists(rounds))]):
        ids = [f"c{number}-{place}" for place in range(count if role == "assistant" else 0)]
        parts = (Text("x" * size), *(ToolCall("pay", {}, id) for id in ids))
        messages.append(Message(role, parts, f"m{number}"))
        messages += [Message("tool", (ToolResult(id, "pay", "ok", ""),), f"r{id}") for id in ids]
    return messages


counts = st.none() | st.integers(1, 12)
sizes = st.none() | st.integers(1, 6000)


@PATIENT
@given(histories(), counts, sizes)
def test_a_window_is_whole_rounds_that_open_with_a_user_and_end_with_the_newest(
    history, count, size
):
    seen = window(history, count, size, memory_size)
    assert is_paired(seen)
    assert seen == [message for message in history if message in seen]
    assert seen[0].role == "user"
    assert seen[-1] == history[-1]
    assert (history[0] in seen) or SUMMARY not in history[0].metadata


@PATIENT
@given(histories(), counts, sizes)
def test_a_window_is_too_large_only_for_a_summary_a_request_and_the_last_round(
    history, count, size
):
    seen = window(history, count, size, memory_size)
    if len(seen) > (count or len(seen)) or sum(map(memory_size, seen)) > (size or 10**9):
        rounds = [m for m in seen if m.role != "tool" and SUMMARY not in m.metadata]
        assert [message.role for message in rounds] in (["user"], ["user", "assistant"])


@PATIENT
@given(histories(), st.sets(st.integers(0, 20)))
def test_a_history_with_holes_is_made_valid_and_loses_nothing_but_stray_results(history, holes):
    left = [message for place, message in enumerate(history) if place not in holes]
    mended = list(paired(left))
    assert is_paired(mended)
    assert [m for m in mended if m.role != "tool"] == [m for m in left if m.role != "tool"]
    assert all(message in left or message.result.outcome == "unknown" for message in mended)
    assert list(paired(history)) == history
