// Turns stored events into turns, each with the spans of time that it is made of.
//
// A span is `{key, kind, label, start, end, outcome, usage}`; `end` is missing while it lasts. The
// start of a model request is not stored, so it is taken from what came before it.

const stepKey = ({ step }) => `step ${step.run ?? ""} ${step.key}`;

/** `{id, text, start, end, status, usage, spans, isWhole}` for each turn that has begun. */
export function readTurns(events) {
  const turns = new Map();
  for (const event of events) {
    if (!event.built_in || !event.turn_id) continue;
    if (!turns.has(event.turn_id)) turns.set(event.turn_id, new Turn(event.turn_id));
    turns.get(event.turn_id).take(event);
  }
  const begun = [...turns.values()].filter((turn) => turn.start);
  return begun.sort((one, other) => one.seq - other.seq);
}

class Turn {
  text = "";
  spans = [];
  isWhole = false;
  #byKey = new Map();
  #waits = new Map(); // the keys of spans, by the step that records their end
  #accepted = null;
  #ready = null; // since when the turn has been free to go on

  constructor(id) {
    this.id = id;
  }

  take({ topic, seq, at, data }) {
    if (topic === "input.accepted" && !this.start) [this.text, this.#accepted] = [data.text, at];
    if (topic === "input.due") this.#accepted = at;
    if (topic.startsWith("input.") || topic === "schedule.fired") return;
    if (topic === "turn.finished" && !this.start) return; // it was withdrawn
    if (!this.start) [this.start, this.#ready, this.seq] = [at, at, seq];
    if (Object.hasOwn(this.#on, topic)) this.#on[topic](data, at, seq);
  }

  #open(key, kind, label, start) {
    const span = { key: `${this.spans.length} ${key}`, kind, label, start };
    this.spans.push(span);
    this.#byKey.set(key, span);
    return span;
  }

  #close(key, end, outcome) {
    const span = this.#byKey.get(key);
    if (span && !span.end) Object.assign(span, { end, outcome });
    this.#ready = end;
  }

  #wait(data, kind, label, at) {
    this.#waits.set(stepKey(data), stepKey(data));
    this.#open(stepKey(data), kind, label, at);
  }

  #on = {
    "turn.started": (_, at) => {
      this.isWhole = true;
      if (!this.#accepted || this.#accepted === at) return;
      this.start = this.#accepted;
      this.#open("queue", "wait", "Queued", this.start).end = at;
    },
    "turn.paused": ({ waits_for, name }, at) => {
      const label = waits_for ? `Waiting for ${name}` : "The server was stopped";
      this.#close("pause", at);
      this.#open("pause", "wait", label, at);
    },
    "turn.resumed": (_, at) => this.#close("pause", at),
    "message.added": (message, at, seq) => {
      if (message.role !== "assistant" || !(message.model || message.usage)) return;
      const span = this.#open(seq, "model", message.model ?? "Model", this.#ready);
      span.usage = message.usage;
      this.#close(seq, at);
    },
    "context.compacted": ({ usage }, at, seq) => {
      this.#open(seq, "model", "Summary", this.#ready).usage = usage;
      this.#close(seq, at);
    },
    "approval.requested": ({ call_id, name }, at) =>
      this.#open(`approval ${call_id}`, "wait", `Approval of ${name}`, at),
    "approval.resolved": ({ call_id, approved }, at) =>
      this.#close(`approval ${call_id}`, at, approved ? "ok" : "denied"),
    "tool.started": ({ call_id, name, child }, at) => {
      this.#close(`call ${call_id}`, at); // it is being run again
      this.#open(`call ${call_id}`, "tool", name, at).child = child;
    },
    "tool.finished": ({ call_id, outcome }, at) => {
      this.#close(`approval ${call_id}`, at, outcome);
      this.#close(`call ${call_id}`, at, outcome);
    },
    "session.updated": ({ child, usage }) => {
      const span = child && this.spans.findLast((each) => each.child === child.session_id);
      if (span) span.usage = usage;
    },
    "step.called": (data) => this.#waits.set(stepKey(data), `call ${data.call.id}`),
    "question.asked": (data, at) => this.#wait(data, "wait", `Question: ${data.prompt}`, at),
    "step.waiting": (data, at) =>
      this.#wait(data, "wait", data.signal ? `Signal: ${data.signal}` : "Sleep", at),
    "step.finished": (data, at) => {
      if (!this.#waits.has(stepKey(data)))
        this.#wait(data, "step", data.step.name ?? data.step.key, data.started_at ?? at);
      this.#close(this.#waits.get(stepKey(data)), at, data.error?.kind ?? "ok");
    },
    "turn.finished": ({ status, usage }, at) => {
      Object.assign(this, { end: at, status, usage });
      for (const span of this.spans) span.end ??= at;
    },
  };
}
