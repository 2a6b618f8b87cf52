// The idempotency keys of requests that the server has not confirmed, and so may have stored.
//
// A key is noted before its request is made, and in local storage, so that it outlives a reload
// and is known to other tabs. Only a digest of the request is kept with it.

const KEY = `greenroom unconfirmed ${location.pathname}`;
const MOST = 200;

const read = () => JSON.parse(localStorage.getItem(KEY) ?? "[]");
const write = (notes) => localStorage.setItem(KEY, JSON.stringify(notes.slice(-MOST)));

/** The key of an earlier request that was made of the same `parts`, if it is still in doubt. */
export function keyInDoubt(parts) {
  const wanted = digest(parts);
  return read().find((note) => note.digest === wanted)?.key;
}

export function doubt(parts, key) {
  if (keyInDoubt(parts) !== key) write([...read(), { digest: digest(parts), key }]);
}

/** Forget a key: for every request that was made under it, or only for the one of `parts`. */
export function settle(key, parts) {
  const only = parts && digest(parts);
  write(read().filter((note) => note.key !== key || (only && note.digest !== only)));
}

/** Call `request(key)`. Until one succeeds, each call with the same `parts` gets the same key. */
export async function once(parts, request) {
  const key = keyInDoubt(parts) ?? randomKey();
  doubt(parts, key);
  await request(key);
  settle(key);
}

export function randomKey() {
  return `console-${crypto.getRandomValues(new BigUint64Array(2)).join("-")}`;
}

/** FNV-1a and the length. `crypto.subtle` is missing from a page that is served by plain HTTP. */
function digest(parts) {
  const text = JSON.stringify(parts);
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x1000193);
  return `${text.length} ${hash}`;
}
