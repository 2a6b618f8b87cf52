// A tenant's quota: in words, against what is spent, and as a form.

import { setQuota } from "../client/operations.js";
import { ask, input } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { literal, whole } from "../ui/format.js";
import { badge } from "../ui/widgets.js";

const PERIODS = { day: "today", month: "this month", ever: "in all" };
const COUNT = { pattern: "0|[1-9][0-9]*", inputmode: "numeric", title: "A whole number" };
const SUM = { pattern: "(0|[1-9][0-9]*)(\\.[0-9]+)?(e-?[0-9]+)?", title: "A sum such as 12.50" };
const DOLLARS = new Intl.NumberFormat("en", {
  style: "currency",
  currency: "USD",
  maximumFractionDigits: 20,
});
const LIMITS = {
  turns_at_once: ["Turns at once", COUNT],
  turns_per_minute: ["Turns a minute", COUNT],
  tokens: ["Tokens", COUNT],
  cost: ["Cost in US dollars", SUM],
};

export const periodText = ({ per = "month" }) => PERIODS[per];

/** One limit, with all its digits. */
export function limitText(quota, name) {
  const limit = quota[name];
  if (limit == null) return "No limit";
  if (typeof limit !== "number") return literal(limit);
  return name === "cost" ? DOLLARS.format(limit) : whole(limit);
}

/** Whether a tenant that has `spent` so much in its period may still ask a model. */
export function standing(quota, spent) {
  const limited = ["tokens", "cost"].filter((name) => quota[name] != null);
  if (!limited.length) return badge("No budget", "plain");
  const share = (name, limit = Number(literal(quota[name]))) => (limit ? spent[name] / limit : 1);
  const used = Math.max(...limited.map((name) => share(name)));
  if (used >= 1) return badge("Quota spent", "bad");
  return badge(`${Math.floor(100 * used)}% used`, used >= 0.8 ? "warn" : "good");
}

export function editQuota(tenant, quota) {
  const boxes = Object.entries(LIMITS).map(([name, [label, form]]) => {
    const value = quota[name] == null ? "" : literal(quota[name]);
    return input(label, name, { ...form, value, placeholder: "No limit" });
  });
  const periods = Object.keys(PERIODS).map((per) =>
    h("option", { selected: per === (quota.per ?? "month") }, per),
  );
  return ask({
    title: `The quota of ${tenant}`,
    body: [
      boxes,
      h("label", null, "Period of the budget, in UTC", h("select", { name: "per" }, periods)),
    ],
    verb: "Save",
    submit({ per, ...limits }) {
      const fields = Object.entries(limits).map(([name, digits]) => `"${name}":${digits || null}`);
      return setQuota(tenant, `{"per":"${per}",${fields.join()}}`);
    },
  });
}
