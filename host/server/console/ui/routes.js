// The address of each view. It lives in the fragment, so the server serves one page.

/** The address of `view`, with those of `parameters` that are set. */
export function href(view, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value);
  return `#/${view}?${new URLSearchParams(given)}`;
}

export const sessionHref = (id) => href("session", { id });

export function openSession(id) {
  location.hash = sessionHref(id);
}

export function currentRoute() {
  const [, name, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { ...Object.fromEntries(new URLSearchParams(query)), name };
}
