"""The promises that are checked after a run, against the record alone.

Each check yields `(kept, evidence)`, and its name is the promise.
"""

from collections import Counter, defaultdict
from datetime import timedelta
from itertools import pairwise

from greenroom.actors.values.messages import INTERIM
from greenroom.actors.values.showing import shown
from tests.simulation.cast import AGENT_TOKENS, is_paired
from tests.simulation.record import EPOCH
from tests.simulation.rest import kept_signals, open_turns, spent

CHECKS = defaultdict(list)


def promise(check):
    CHECKS[check.__module__].append(check)
    return check


def broken(record, features, *modules):
    evidence = Evidence(record, features)
    return [
        f"{check.__name__.replace('_', ' ')}: {detail}"
        for module in modules
        for check in CHECKS[module.__name__]
        for kept, detail in check(evidence)
        if not kept
    ]


class Evidence:
    """The record, indexed. The ids of turns and calls are unique across sessions."""

    def __init__(self, record, features):
        self.of, self.features = record.of, features
        self.stories, self.survivors = record.stories, record.current
        self.turns, self.calls = defaultdict(list), defaultdict(list)
        self.by_id, self.runs = defaultdict(list), defaultdict(list)
        for story in record.stories:
            for event in story.events:
                self.by_id[story.id].append(event)
                self.turns[event.turn_id].append(event)
                if event.topic.startswith(("tool.", "approval.")):
                    self.calls[event.data.call_id].append(event)
        for run in record.of("ran"):
            self.runs[run.call].append(run)

    def events(self, topic):
        return [event for story in self.stories for event in story.of(topic)]

    def time_of(self, fact):
        return EPOCH + timedelta(seconds=fact.time)


def data(events, topic):
    return [event.data for event in events if event.topic == topic]


# Acknowledged means on disk. That published events survive is checked at each restart.


@promise
def what_a_call_returned_is_stored(seen):
    for fact in seen.of("sent"):
        yield (
            fact.text in [each.text for each in data(seen.turns[fact.turn], "input.accepted")],
            fact,
        )
    for fact in seen.of("result"):
        yield data(seen.turns[fact.turn], "turn.finished") == [fact.result], fact
    for fact in seen.of("cancelled"):
        yield (
            [r.status for r in data(seen.turns[fact.turn], "turn.finished")] == ["cancelled"],
            fact,
        )
    for fact in seen.of("answered"):
        answers = data(seen.calls[fact.call], "approval.resolved")
        yield [answer.approved for answer in answers] == [fact.approved], fact
    for fact in seen.of("changed"):
        yield any(fact.word in repr(event.data) for event in seen.by_id[fact.session][::-1]), fact
    for fact in seen.of("marked"):
        yield data(seen.by_id[fact.session], fact.topic), fact
    for fact in seen.of("read"):
        yield fact.message in data(seen.by_id[fact.session], "message.added"), fact
    for fact in seen.of("deleted"):
        yield all(story.events[0] != fact.created for story in seen.survivors.values()), fact


@promise
def an_input_is_taken_once_and_a_refused_one_never(seen):
    for story in seen.stories:
        keys = Counter(event.data.key for event in story.of("input.accepted") if event.data.key)
        yield max(keys.values(), default=1) == 1, keys
    tries = Counter(fact.text for fact in seen.of("sending"))
    tries.subtract(fact.text for fact in seen.of("refused"))
    inputs = [event.data for event in seen.events("input.accepted")]
    inputs = [each for each in inputs if each.key != "task" and not each.schedule]
    for text, times in Counter(each.text for each in inputs).items():
        yield times <= tries[text], text


# Tools


@promise
def a_tool_call_starts_at_most_once(seen):
    for runs in seen.runs.values():
        yield len(runs) == 1 or runs[0].tool in ("look", "keep", "survey"), runs


@promise
def a_tool_runs_only_after_its_intent_is_stored(seen):
    for call, runs in seen.runs.items():
        intents = data(seen.calls[call], "tool.started")
        yield len(runs) <= len(intents), runs
        yield all(i.arguments == {"what": run.what} for i in intents for run in runs), runs


@promise
def a_tool_runs_only_with_the_approval_that_it_needs(seen):
    for story in seen.stories:
        always, approved, asked, unknown, started = set(), set(), {}, set(), {}
        for event in story.events:
            fact = event.data
            if event.topic == "approval.requested":
                yield fact.call_id not in asked, event
                asked[fact.call_id] = fact
            elif event.topic == "approval.resolved" and fact.approved:
                request = asked[fact.call_id]
                yield not request.expires_at or event.at < request.expires_at, event
                approved.add(fact.call_id)
                always |= {request.name} if fact.always else set()
            elif event.topic == "tool.started" and fact.name in ("pay", "plan", "refund"):
                call = started[fact.call_id] = (event.turn_id, fact.name, fact.arguments["what"])
                needed = call in unknown or (fact.name == "refund" and "refund" not in always)
                yield fact.call_id in approved or not needed, event
            elif event.topic == "tool.finished" and fact.outcome == "unknown":
                unknown.add(started.get(fact.call_id))


@promise
def a_result_tells_the_truth(seen):
    returned = {fact.call for fact in seen.of("returned")}
    for event in seen.events("tool.finished"):
        end = event.data
        runs, intents = seen.runs.get(end.call_id), data(seen.calls[end.call_id], "tool.started")
        if end.outcome in ("denied", "never_ran"):
            yield not runs, event
        elif end.outcome in ("cancelled", "unknown"):
            yield intents, event
        elif end.name.startswith("transfer"):
            yield end.outcome != "ok" or intents, event
        elif end.outcome == "ok" and not any(intent.child or intent.durable for intent in intents):
            yield (
                intents and end.call_id in returned and end.preview == f"did {runs[0].what}",
                event,
            )


@promise
def a_result_is_unknown_only_after_a_crash(seen):
    for fact in seen.of("published"):
        event = fact.event
        if event.topic == "tool.finished" and event.data.outcome == "unknown":
            crashed = any(each.session == event.session_id for each in seen.of("crashing"))
            runs = seen.runs.get(event.data.call_id)
            yield crashed or not runs or runs[0].life < fact.life, event


@promise
def hooks_are_obeyed_and_hear_only_what_is_stored(seen):
    for run in seen.of("ran") if "hooks" in seen.features else ():
        yield not run.what.endswith(("-1", "-2")), run
    heard = [(fact.session, fact.event) for fact in seen.of("hooked")]
    for session, event in heard:
        stored = [each for each in seen.by_id[session] if each.seq == event.seq]
        is_stored = event in stored or event in map(shown, stored)
        yield is_stored and heard.count((session, event)) == 1, event


@promise
def calls_with_one_order_key_run_one_at_a_time_in_their_order(seen):
    for event in seen.events("message.added"):
        calls = [call.id for call in event.data.tool_calls if call.name == "append"]
        for place, call in enumerate(calls):
            for start in (each for each in seen.calls[call] if each.topic == "tool.started"):
                ends = [seen.calls[earlier][-1:] for earlier in calls[:place]]
                yield (
                    all(data(end, "tool.finished") and end[0].seq < start.seq for end in ends),
                    start,
                )


@promise
def a_handoff_is_stored_with_its_result_and_the_new_agent_answers(seen):
    agent_after = {}
    for story in seen.stories:
        agent, has_moved = story.created.agent, False
        for event, following in pairwise([*story.events, story.events[0]]):
            if event.topic == "tool.finished" and event.data.name.startswith("transfer"):
                moves = following.topic == "session.updated" and bool(following.data.agent)
                yield moves or event.data.outcome != "ok", event
                yield not (moves and has_moved), event
                has_moved |= moves
            elif event.topic == "session.updated":
                agent = event.data.agent or agent
                has_moved &= bool(event.turn_id) or not event.data.agent  # moved from outside
            elif event.topic == "message.added":
                agent_after[event.data.id] = agent
                has_moved &= event.data.role != "assistant"
    for fact in seen.of("asked"):
        yield agent_after.get(fact.after, fact.agent) == fact.agent, fact


# History and turns


@promise
def each_call_has_exactly_one_result(seen):
    for story in seen.survivors.values():
        yield is_paired(story.messages), story.id
    for call, events in seen.calls.items():
        yield len(data(events, "tool.finished")) <= 1, call


@promise
def turns_run_one_at_a_time_in_the_order_of_acknowledgement(seen):
    for story in seen.stories:
        queue, timers, running = [], {}, None
        for event in story.events:
            turn = event.turn_id
            if event.topic == "input.accepted" and event.data.due:
                timers[turn] = event.data.due
            elif event.topic == "input.accepted" and turn != running:
                queue.append(turn)
            elif event.topic == "input.due":
                yield timers.pop(turn) <= event.at, event
                queue.append(turn)
            elif event.topic == "schedule.fired":
                yield timers[turn] <= event.at < event.data.next_at, event
                timers[turn] = event.data.next_at
            elif event.topic == "turn.started":
                yield running is None and queue[:1] == [turn], event
                running, queue = turn, queue[1:]
            elif event.topic == "turn.finished" and turn == running:
                running = None
            elif event.topic == "turn.finished":
                yield event.data.status == "cancelled" and turn in (*queue, *timers), event
                queue = [each for each in queue if each != turn]
                timers.pop(turn, None)
            elif event.topic in ("message.added", "tool.started", "tool.finished"):
                yield turn == running, event


@promise
def no_input_is_dropped(seen):
    for story in seen.survivors.values():
        yield not open_turns(story), story.id
        for event in story.of("input.accepted"):
            turn = seen.turns[event.turn_id]
            said = [m.text for m in data(turn, "message.added") if m.role == "user"]
            yield said.count(event.data.text) == len(data(turn, "turn.started")), event


@promise
def a_turn_keeps_to_its_options_and_budget(seen):
    for story in seen.stories:
        capped = "budgets" in seen.features and story.created.agent == "default"
        for started in story.of("turn.started"):
            events = seen.turns[started.turn_id]
            options, steps = events[0].data.options, 0
            budgets = [
                *[AGENT_TOKENS] * capped,
                *([options.budget.tokens] if options.budget else []),
            ]
            for place, event in enumerate(events):
                if event.topic == "tool.started":
                    yield options.tool_choice != "none", event
                    yield event.data.name in (options.allowed_tools or [event.data.name]), event
                elif event.topic == "message.added" and event.data.role == "assistant":
                    if story.created.agent in ("flow", "inner"):  # it asks no model
                        continue
                    if event.data.tool_calls and story.created.agent == "guest":
                        continue  # it records a call, and no request
                    if story.created.agent == "guest" and INTERIM not in event.data.metadata:
                        continue  # a cut-off repeat of a request whose record the disk had delayed
                    steps += 1
                    yield steps <= (options.max_steps or steps), event
                    # The step's own failed attempts are stored in the same decision.
                    before = spent(each for each in events[:place] if each.at < event.at)
                    yield all(before < budget for budget in budgets), event


@promise
def a_held_session_takes_no_input(seen):
    ends = {"session.unarchived": "archived", "session.restored": "closed"}
    ends["session.unquarantined"] = "quarantined"
    for story in seen.stories:
        holds = set()
        for event in story.events:
            if (hold := event.topic.removeprefix("session.")) in ends.values():
                holds.add(hold)
            holds.discard(ends.get(event.topic))
            if event.topic in ("input.accepted", "input.due", "turn.started", "tool.started"):
                yield not holds, event


@promise
def a_copy_is_whole_or_absent(seen):
    for fact in seen.of("copying"):
        for story in (story for story in seen.stories if story.id == fact.session):
            yield [m.text for m in story.messages[: len(fact.texts)]] == fact.texts, fact


# Workflows


@promise
def a_replay_is_given_what_the_first_run_was(seen):
    first = {}
    for fact in seen.of("saw"):
        yield first.setdefault((fact.run, fact.place), fact.got) == fact.got, fact


@promise
def a_step_runs_again_only_if_its_result_was_not_stored(seen):
    stored = {}
    for fact in (*seen.of("published"), *seen.of("found")):
        if fact.event.topic == "step.finished" and fact.event.data.step.name == "compute":
            stored[str(fact.event.data.value).rpartition("=")[0]] = fact.index
    for fact in seen.of("stepped"):
        yield fact.index < stored.get(fact.word, fact.index + 1), fact
        yield fact.word != "changed code", fact


@promise
def a_run_makes_each_call_once_and_is_held_only_by_changed_code(seen):
    made = Counter(event.data.call.arguments.get("what") for event in seen.events("step.called"))
    yield all(times == 1 for what, times in made.items() if what), made
    yield "deploys" in seen.features or not seen.events("run.held"), seen.events("run.held")


@promise
def a_question_ends_before_the_call_that_asked_it(seen):
    for story in seen.stories:
        asked = {}
        for event in story.events:
            if event.topic == "question.asked":
                asked[event.data.id] = event.data.step.run
            elif event.topic == "question.resolved":
                yield asked.pop(event.data.id, None) is not None, event
            elif event.topic == "tool.finished":
                yield event.data.call_id not in asked.values(), event


@promise
def an_answer_or_a_signal_is_never_lost_and_counts_once(seen):
    for fact in seen.of("replied"):
        events = seen.by_id[fact.session]
        ends = [each.outcome for each in data(events, "question.resolved") if each.id == fact.id]
        values = [record.value for record in data(events, "step.finished")]
        yield ends == ["answered"] and (fact.word in values or [fact.word] in values), fact
    for fact in seen.of("signalled"):
        yield fact.word in [s.key for s in data(seen.by_id[fact.session], "signal.received")], fact
    for story in seen.stories:
        keys = Counter(event.data.key for event in story.of("signal.received") if event.data.key)
        yield max(keys.values(), default=1) == 1 and kept_signals(story) >= 0, story.id
        for passed, end in zip(
            story.of("signal.passed"), story.of("signal.delivered"), strict=False
        ):
            below = data(seen.by_id[passed.data.session_id], "signal.received")
            arrived = passed.data.key in [signal.key for signal in below]
            yield arrived == end.data.arrived or "deletes" in seen.features, passed
    takers = defaultdict(set)
    for fact in seen.of("saw"):
        if str(fact.got[1]).startswith("signal-"):
            takers[fact.got[1]].add((fact.run, fact.place))
    for word, places in takers.items():  # a retry may reach the next session of that id
        yield len(places) == 1 or "deletes" in seen.features, word


@promise
def a_hosted_agent_that_completes_has_saved_its_history(seen):
    for story in seen.stories if "hosting" in seen.features else ():
        for end in story.of("turn.finished") if story.created.agent == "guest" else ():
            saved = data(seen.turns[end.turn_id], "history.saved")
            is_completed = end.data.status == "completed"
            yield [each.data[-1] for each in saved] == [end.data.text] * is_completed, end


# Durable actors


@promise
def a_session_s_actor_changes_once_for_each_call_that_succeeds(seen):
    for story in seen.stories:
        words, whats = [], {}
        for event, following in pairwise(story.events):
            end = following.data
            if event.topic == "tool.started":
                whats[event.data.call_id] = event.data.arguments.get("what")
            kept = following.topic == "tool.finished" and (end.name, end.outcome) == ("keep", "ok")
            if event.topic == "actor.saved" and event.turn_id:
                kept |= "its result is withheld" in end.preview
                yield kept and event.data.state["words"] == [*words, whats[end.call_id]], event
            else:
                yield not kept, following
            words = event.data.state["words"] if event.topic == "actor.saved" else words


@promise
def a_keyed_actor_keeps_what_it_answered_and_nothing_that_it_undid(seen):
    undone, last = {fact.word for fact in seen.of("undone")}, {}
    for fact in seen.of("entered"):
        words, before = fact.words, last.get(fact.key, [])
        yield words[: len(before)] == before and fact.word in (None, *words[-1:]), fact
        yield len(set(words)) == len(words) and undone.isdisjoint(words), fact
        last[fact.key] = words


# Sub-agents and usage


@promise
def a_call_of_an_agent_has_one_child_with_one_task(seen):
    for call, events in seen.calls.items():
        children = {intent.child for intent in data(events, "tool.started")}
        yield len(children) <= 1, call
        for child in filter(None, children):
            inputs = [e for e in seen.by_id[child] if e.topic == "input.accepted"]
            tasks = [event.turn_id for event in inputs if event.data.key == "task"]
            deleted = any(story.gone for story in seen.stories if story.id == child)
            yield len(tasks) <= 1 or deleted, child
            for end in data(events, "tool.finished"):
                if end.outcome == "ok":
                    results = [r for task in tasks for r in data(seen.turns[task], "turn.finished")]
                    yield end.preview in [result.text for result in results], call


@promise
def a_cancel_reaches_every_sub_agent(seen):
    stopped = {(e.data.session_id, e.session_id): e.at for e in seen.events("child.stopped")}
    for story in seen.survivors.values():
        for end in data(story.events, "tool.finished"):
            children = [i.child for i in data(seen.calls[end.call_id], "tool.started") if i.child]
            if children and end.outcome != "ok" and (child := seen.survivors.get(children[0])):
                at = stopped.get((child.id, story.id))
                tasks = [e.turn_id for e in child.of("input.accepted") if e.data.key == "task"]
                yield at and all(seen.turns[task][-1].at <= at for task in tasks[:1]), child.id


@promise
def usage_is_counted_exactly_once(seen):
    own, counted = 0, Counter()
    for event in seen.events("session.updated"):
        if child := event.data.child:
            counted[child.session_id, child.created_at] += event.data.usage.total_tokens
            own -= event.data.usage.total_tokens
        elif event.data.metadata:  # a client's addition
            own -= event.data.usage.total_tokens
    for story in seen.stories:
        own += (total := spent(story.events))
        if story.created.ancestors:
            in_parent = counted[story.id, story.events[0].at]
            yield in_parent <= total if story.gone else in_parent == total, (story.id, in_parent)
    billed = sum(fact.tokens for fact in seen.of("billed"))
    # A request in flight is lost with its actor, and so is a report that could not be stored.
    lossy = {"crashes", "restarts", "deletes", "bad disk", "full disk"} & {*seen.features}
    yield own <= billed if lossy else own == billed, f"{own} stored, {billed} billed"


# The bus


@promise
def a_named_subscriber_gets_every_stored_event_in_order(seen):
    if "subscriber" not in seen.features:
        return
    delivered = defaultdict(list)
    for fact in seen.of("delivered"):
        delivered[fact.event.session_id].append(fact.event)
    for story in seen.stories:
        reached = 0
        for event in delivered[story.id]:
            if story.events[event.seq - 1 : event.seq] == [event]:
                yield event.seq <= reached + 1 and not story.created.incognito, event
                reached = max(reached, event.seq)
        yield story.gone or reached == len(story.events), (story.id, reached)


@promise
def a_parked_event_is_handled_once_it_is_retried(seen):
    if "subscriber" not in seen.features:
        return
    handled = [fact.event for fact in seen.of("handled")]
    for story in seen.stories:
        if not (story.gone or story.created.incognito):
            for event in story.events:
                yield event.topic != "input.accepted" or event in handled, event
