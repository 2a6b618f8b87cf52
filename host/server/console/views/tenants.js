// The tenants with what they have spent, and one tenant's quota and spending by day.

import * as api from "../client/operations.js";
import { editQuota, limitText, periodText, standing } from "../operations/quota.js";
import { figures, Sheet } from "../operations/sheet.js";
import { costText, daysAgo, periodStart, plot, sum } from "../operations/spending.js";
import { h } from "../ui/dom.js";
import { whole } from "../ui/format.js";
import { href } from "../ui/routes.js";
import { empty, heading } from "../ui/widgets.js";

const READ_MS = 10_000;
const MOST = 25; // each costs two requests
const DAYS = 30;

export function showTenants(root, { id }, signal) {
  if (id) showOne(root, id, signal);
  else showAll(root, signal);
}

/** A tenant's quota, and what it has `spent` in the quota's period. */
async function account(name) {
  const quota = await api.quota(name);
  const days = await api.usageByDay(name, periodStart(quota));
  return { name, quota, spent: sum(Object.values(days).flatMap(Object.values)) };
}

function showAll(root, signal) {
  const find = h("input", {
    type: "search",
    placeholder: "Find by name",
    "aria-label": "Find by name",
  });
  const sheet = new Sheet({ what: "The tenants", read, draw, every: READ_MS, signal });
  find.oninput = sheet.refresh;

  async function read() {
    const wanted = find.value.trim().toLowerCase();
    const names = (await api.tenants()).filter((name) => name.toLowerCase().includes(wanted));
    const items = await Promise.all(names.slice(0, MOST).map(account));
    return { wanted, items, count: names.length };
  }

  function draw({ wanted, items, count }) {
    const against = (text, quota, name) => [
      text,
      quota[name] != null && h("p.faint", null, `of ${limitText(quota, name)}`),
    ];
    return sheet.table({
      title: wanted ? `Names that hold “${wanted}”` : "By name",
      more: count > MOST && `The first ${MOST} of ${whole(count)}`,
      none: wanted ? "There are none." : "There are none. runtime.tenant(name) is one's view.",
      columns: ["Tenant", "Quota", "Period", "Cost", "Tokens"],
      items,
      keyOf: (each) => each.name,
      cells: ({ name, quota, spent }) => [
        h("a", { href: href("tenants", { id: name }) }, name),
        standing(quota, spent),
        periodText(quota),
        against(costText(spent), quota, "cost"),
        against(whole(spent.tokens), quota, "tokens"),
      ],
    });
  }

  root.append(
    heading("Tenants", "What each has spent in its quota's period.", find),
    sheet.element,
  );
}

function showOne(root, name, signal) {
  const sheet = new Sheet({ what: "The tenant", read, draw, every: READ_MS, signal });
  let measure = "cost";

  async function read() {
    const [names, own, charges, mayEdit] = await Promise.all([
      api.tenants(),
      account(name),
      api.usageByDay(name, daysAgo(DAYS - 1)),
      api.isOperator(),
    ]);
    return { ...own, charges, mayEdit, exists: names.includes(name) };
  }

  function draw({ quota, spent, charges, mayEdit, exists }) {
    if (!exists) return empty("No such tenant", "A tenant exists from its first session or quota.");
    const days = Array.from({ length: DAYS }, (_, place) => daysAgo(DAYS - 1 - place));
    const daily = days.map((day) => [day, sum(Object.values(charges[day] ?? {}))]);
    const charged = Object.values(charges).flatMap(Object.entries);
    const models = [...Map.groupBy(charged, ([model]) => model || "Added by the application")];
    const onclick = () => editQuota(name, quota).then(sheet.refresh);
    return [
      figures({
        [`Cost ${periodText(quota)}`]: costText(spent),
        [`Tokens ${periodText(quota)}`]: whole(spent.tokens),
      }),
      section(
        "Quota",
        standing(quota, spent),
        mayEdit && h("button", { onclick }, "Edit the quota"),
      ),
      figures({
        Cost: limitText(quota, "cost"),
        Tokens: limitText(quota, "tokens"),
        "Turns at once": limitText(quota, "turns_at_once"),
        "Turns a minute": limitText(quota, "turns_per_minute"),
      }),
      section(`The last ${DAYS} days, in UTC`, toggle("cost", "Cost"), toggle("tokens", "Tokens")),
      plot(daily, measure),
      totals(
        "By model",
        "Model",
        models.map(([model, some]) => [model, sum(some.map((each) => each[1]))]),
      ),
      totals("By day", "Day", daily.filter(([day]) => day in charges).reverse()),
    ];
  }

  function toggle(wanted, label) {
    const onclick = () => {
      measure = wanted;
      sheet.paint();
    };
    return h("button.quiet", { "aria-pressed": String(measure === wanted), onclick }, label);
  }

  function totals(title, column, items) {
    return sheet.table({
      title,
      none: "Nothing was charged in these days.",
      columns: [column, "Cost", "Tokens"],
      items,
      keyOf: ([key]) => key,
      cells: ([key, spent]) => [key, costText(spent), whole(spent.tokens)],
    });
  }

  const links = [
    h("a", { href: href("", { tenant: name }) }, "Its sessions"),
    h("a", { href: href("approvals", { tenant: name }) }, "Its approvals"),
    h("a", { href: "#/tenants" }, "All tenants"),
  ];
  root.append(heading(name, "A tenant's quota and spending.", links), sheet.element);
}

const section = (title, ...more) => h("header", null, h("h2", null, title), more);
