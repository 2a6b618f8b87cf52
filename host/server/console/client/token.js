// The bearer token: taken from the link or asked for, and kept for this tab unless told otherwise.

import { ask, checkbox, input } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";

const KEY = `greenroom token ${location.pathname}`;
const FITS_A_HEADER = /^[ -~]+$/;

let asking = null;
let refused = false;

const stored = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

/** Move a token out of the address, so that a copied link does not hold it. */
export function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  history.replaceState(null, "", "#/");
  if (!FITS_A_HEADER.test(token)) return;
  sessionStorage.setItem(KEY, token);
  document.getElementById("token")?.closest("dialog").close();
}

/** The token. While there is none, every caller waits on one question. */
export async function token() {
  while (!stored()) await (asking ??= askForToken().finally(() => (asking = null)));
  return stored();
}

export function forgetToken(wrong) {
  refused = true;
  for (const storage of [sessionStorage, localStorage]) {
    if (storage.getItem(KEY) === wrong) storage.removeItem(KEY);
  }
}

function askForToken() {
  return ask({
    title: "Enter the access token",
    required: true,
    body: [
      refused && h("p.problem", null, "The server refused the last token."),
      h(
        "p",
        null,
        "It is the value of ",
        h("code", null, "GREENROOM_TOKEN"),
        ", or the end of the link that ",
        h("code", null, "greenroom serve"),
        " printed when it started.",
      ),
      input("Token", "token", { id: "token", type: "password", required: true }),
      checkbox("Remember it in this browser", "remember"),
    ],
    verb: "Connect",
    submit(values) {
      const token = values.token.trim();
      if (!FITS_A_HEADER.test(token))
        throw new Error("A token has only ASCII letters, digits and signs.");
      (values.remember ? localStorage : sessionStorage).setItem(KEY, token);
    },
  });
}
