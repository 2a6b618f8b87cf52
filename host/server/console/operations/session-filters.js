// The controls that narrow the list of sessions.

import { agentNames } from "../client/api.js";
import { afterTyping, h } from "../ui/dom.js";

const STATES = {
  "": "Any state",
  "streaming,tool_exec": "Running",
  awaiting_approval: "Waiting for a person",
  error: "Failed",
  cancelled: "Cancelled",
  idle: "Idle",
  closed: "Closed",
};

const option = ([value, label]) => h("option", { value }, label);

export class SessionFilters {
  #state = h("select", { title: "Filter by state" }, Object.entries(STATES).map(option));
  #agent = h("select", { title: "Filter by agent" }, option(["", "Any agent"]));
  #tenant = h("input", {
    title: "Filter by tenant",
    placeholder: "Any tenant",
    spellcheck: "false",
    autocapitalize: "off",
  });
  element = h("div.list-filters", null, this.#state, this.#agent, this.#tenant);

  constructor(onChange) {
    this.#state.onchange = this.#agent.onchange = onChange;
    this.#tenant.oninput = afterTyping(onChange);
  }

  /** Fetch the agents' names, unless that has been done. */
  async findAgents() {
    if (this.#agent.length > 1) return;
    const names = await agentNames().catch(() => []);
    if (this.#agent.length === 1) this.#agent.append(...names.map((name) => option([name, name])));
  }

  /** The filters that are set, as arguments of `GET /v1/sessions`. */
  get query() {
    const all = {
      state: this.#state.value && this.#state.value.split(","),
      agent: this.#agent.value,
      tenant: this.#tenant.value.trim(),
    };
    return Object.fromEntries(Object.entries(all).filter(([, value]) => value));
  }

  /** Clear every filter, and then keep to `tenant` if one is given. */
  reset(tenant = "") {
    this.#state.value = this.#agent.value = "";
    this.#tenant.value = tenant;
  }
}
