// Shows whether what is on the page is current.

const failing = new Set();

/** Record whether `source`, a stream or the plain requests, reaches the server. */
export function report(source, working) {
  if (working) failing.delete(source);
  else failing.add(source);
  const status = document.getElementById("connection");
  const text = failing.size ? "Reconnecting" : "Live";
  if (status.textContent === text) return;
  status.textContent = text;
  status.dataset.tone = failing.size ? "warn" : "good";
  document.getElementById("offline").hidden = !failing.size;
}

export const isDisconnected = () => failing.size > 0;

export function forget(source) {
  if (failing.has(source)) report(source, true);
}
