// Shows whether what is on the page is current.

const troubled = new Set();

/** Note whether `source`, a stream or the plain requests, is getting through. */
export function report(source, working) {
  if (working) troubled.delete(source);
  else troubled.add(source);
  const status = document.getElementById("connection");
  const text = troubled.size ? "Reconnecting" : "Live";
  if (status.textContent === text) return;
  status.textContent = text;
  status.dataset.tone = troubled.size ? "warn" : "good";
  document.getElementById("offline").hidden = !troubled.size;
}

export const isTroubled = () => troubled.size > 0;

export function forget(source) {
  if (troubled.has(source)) report(source, true);
}
