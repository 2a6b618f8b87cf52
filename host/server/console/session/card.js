// What the cards of approvals and questions share. A card is built once and never redrawn, so its
// height changes only by what is done in it.

import { h, patch } from "../ui/dom.js";
import { ago, literal, when } from "../ui/format.js";
import { sessionLink, time } from "../ui/widgets.js";

export const ROUNDS = "This browser may have rounded these numbers. Answer from a newer one.";

/** A card has the class `approval` for as long as it waits. */
export function card(label, title, ...body) {
  return h(
    "article.card.approval",
    { "aria-label": label, tabindex: -1 },
    h("header", null, title),
    h("p.details"),
    body,
    h("p.outcome", { role: "status" }),
  );
}

/** Fill the line that says who asks and since when. It never wraps. */
export function showDetails(card, { session_id, tenant, requested_at, expires_at }, origin) {
  const age = requested_at && ago(requested_at);
  patch(
    card.querySelector(".details"),
    origin && sessionLink(session_id, literal(origin)),
    tenant && h("span", null, `Tenant ${literal(tenant)}`),
    age && time(requested_at, age === "now" ? "Asked just now" : `Asked ${age} ago`),
    expires_at && time(expires_at, `Expires at ${when(expires_at)}`),
  );
}

/** Put `outcome` in the place of the card's buttons. */
export function spend(card, outcome) {
  if (card.contains(document.activeElement)) card.focus({ preventScroll: true });
  card.classList.replace("approval", "spent");
  for (const control of card.querySelectorAll("button, input, select, textarea"))
    control.disabled = true;
  card.querySelector(".outcome").textContent = outcome;
}
