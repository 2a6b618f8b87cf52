// Sums of a tenant's charges, and their plot. Days are in UTC, and written as 2030-01-31.

import { h } from "../ui/dom.js";
import { cost, short, tokensOf, whole } from "../ui/format.js";

const DAY_MS = 86_400_000;
const TOP = 24; // of the plot's bars, in pixels
const BASE = 174;

export const daysAgo = (count) => new Date(Date.now() - count * DAY_MS).toISOString().slice(0, 10);

/** The first day that counts towards a quota, or null if all do. */
export function periodStart({ per = "month" }) {
  return { day: daysAgo(0), month: `${daysAgo(0).slice(0, 8)}01`, ever: null }[per];
}

/** Adds up usages. `cost` is what is known of it, as a quota counts it. */
export function sum(usages) {
  return {
    tokens: usages.reduce((total, usage) => total + tokensOf(usage), 0),
    cost: usages.reduce((total, usage) => total + (usage.cost ?? 0), 0),
    unpriced: usages.some((usage) => usage.cost == null && tokensOf(usage) > 0),
  };
}

export function costText(spent) {
  if (!spent.unpriced) return cost(spent);
  return spent.cost ? `at least ${cost(spent)}` : "unknown";
}

const MEASURES = {
  cost: { name: "Cost", text: costText, tick: (dollars) => cost({ cost: dollars }) },
  tokens: { name: "Tokens", text: (spent) => whole(spent.tokens), tick: short },
};

/** A bar for each of `days`, which are `[day, sum]`. `measure` is "cost" or "tokens". */
export function plot(days, measure) {
  const { name, text, tick } = MEASURES[measure];
  const [peakDay, peak] = days.reduce((a, b) => (b[1][measure] > a[1][measure] ? b : a));
  const width = 100 / days.length;
  const bars = days.map(([day, spent], place) => {
    const height = spent[measure] && Math.max(1, ((BASE - TOP) * spent[measure]) / peak[measure]);
    const box = {
      x: `${(place + 0.1) * width}%`,
      width: `${0.8 * width}%`,
      y: BASE - height,
      height,
    };
    return svg("rect", box, svg("title", {}, `${day}: ${text(spent)}`));
  });
  const [first, last] = [days[0][0], days.at(-1)[0]];
  const highest = peak[measure] ? `The highest is ${text(peak)}, on ${peakDay}.` : "None is known.";
  const drawing = svg(
    "svg",
    { role: "img", "aria-label": `${name} a day from ${first} to ${last}. ${highest}` },
    [TOP, BASE].map((y) => svg("line", { x1: 0, x2: "100%", y1: y, y2: y })),
    bars,
    svg("text", { y: TOP - 7 }, peak[measure] ? tick(peak[measure]) : highest),
    svg("text", { y: BASE + 18 }, first),
    svg("text", { x: "100%", y: BASE + 18, "text-anchor": "end" }, last),
  );
  return h("div.plot", null, drawing);
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}
