"""The promises about waiting for a model, and about tenants' ledgers and quotas."""

from math import inf

from greenroom.bus.tenancy import tenant_of
from greenroom.kernel.journal import short_hash
from tests.simulation.promises import data, promise
from tests.simulation.provider import AWAY, OUTAGE_SECONDS
from tests.simulation.rest import spent


def ledgers(seen):
    return [story for story in seen.stories if story.is_ledger]


@promise
def a_turn_that_waits_does_nothing_and_is_not_blamed_for_a_crash(seen):
    for events in (events for turn, events in seen.turns.items() if turn):
        waits = False
        for event in events:
            if event.topic == "turn.paused":
                waits = bool(event.data.waits_for)
            elif event.topic == "turn.resumed":
                yield event.data.admitted == waits and not (waits and event.data.after_crash), event
                waits = False
            elif waits and event.topic in ("tool.started", "turn.finished"):
                yield getattr(event.data, "reason", "") in _FROM_OUTSIDE, event


_FROM_OUTSIDE = ("cancelled", "interrupted", "quarantined")


@promise
def a_document_stays_with_its_input(seen):
    sent = {fact.text for fact in seen.of("sent")} if "documents" in seen.features else ()
    for event in seen.events("message.added"):
        is_input = event.turn_id and event.data.role == "user" and "title-" not in event.session_id
        if is_input and event.data.text in sent:
            yield [each.text for each in event.data.documents] == [event.data.text], event


@promise
def an_outage_fails_a_turn_only_after_its_time(seen):
    for fact in seen.of("published"):
        if fact.event.topic == "turn.finished" and AWAY in (fact.event.data.error or ""):
            yield fact.time - seen.of("unavailable")[0].time >= OUTAGE_SECONDS - 0.01, fact


@promise
def a_tenant_is_charged_once_for_what_its_model_was_asked(seen):
    # Only the end of a process loses a charge; and a stop does so only if the disk fails it.
    faults = {"bad disk", "full disk"} & {*seen.features}
    *ends, _audit = seen.of("ended")
    lossy = len(ends) > 1 and (faults or not all(end.orderly for end in ends))
    for ledger in ledgers(seen):
        charges = data(ledger.events, "usage.charged")
        yield len({charge.key for charge in charges}) == len(charges), [c.key for c in charges]
        charged = sum(charge.usage.total_tokens for charge in charges if charge.model)
        billed = sum(f.tokens for f in seen.of("billed") if f.tenant == ledger.created.tenant)
        is_exact = not (lossy or faults or "crashes" in seen.features)  # a repeat is charged once
        most = billed + sum(fact.tokens for fact in seen.of("probed"))
        yield (billed if is_exact else 0) <= charged <= most, f"{charged} of {billed}"


@promise
def a_request_is_charged_before_its_answer_is_stored(seen):
    charges = seen.events("usage.charged")
    for story in (story for story in seen.stories if story.created.tenant):
        root = short_hash((*story.created.ancestors, story.id)[0])
        times = [each.at for each in charges if each.data.session == root and each.data.model]
        cut_short = {e.at for e in story.of("turn.finished") if e.data.status != "completed"}
        answers = [e for e in story.of("message.added") if e.data.usage and e.at not in cut_short]
        for number, answer in enumerate(answers):
            yield number < len(times) and times[number] <= answer.at, answer


def _spans_with_nothing_left(ledger):
    """From each moment at which the quota of tokens was spent, to its next change."""
    most, tokens, since = inf, 0, None
    for event in ledger.events:
        if event.topic == "usage.charged":
            tokens += event.data.usage.total_tokens
        elif event.topic == "quota.set":
            if since:
                yield since, event.at
            most, since = event.data.tokens or inf, None
        since = since or (event.at if tokens >= most else None)
    if since:
        yield since, since.replace(year=9999)


@promise
def a_spent_quota_refuses_input_and_requests_and_nothing_else_does(seen):
    spans = {each.created.tenant: [*_spans_with_nothing_left(each)] for each in ledgers(seen)}
    for story in seen.stories:
        for since, until in spans.get(story.created.tenant, ()):
            for event in story.of("turn.started"):
                events = seen.turns[event.turn_id]
                yield not (since < event.at and events[-1].at < until and spent(events)), event
    for fact in seen.of("sent"):
        first = next(each for each in seen.of("sending") if each.text == fact.text)
        for since, until in spans.get(tenant_of(fact.session), ()):
            yield not (since < seen.time_of(first) and seen.time_of(fact) < until), fact
    for fact in seen.of("refused"):
        if fact.why == "QuotaExceeded":
            now = seen.time_of(fact)
            yield any(since <= now for since, _ in spans[tenant_of(fact.session)]), fact
