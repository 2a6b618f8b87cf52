// The address of each view. It lives in the fragment, so the server serves one page.

export const sessionHref = (id) => `#/session?${new URLSearchParams({ id })}`;
export const busHref = (topic) => `#/bus?${new URLSearchParams({ topic })}`;

export function approvalsHref(filters) {
  const given = Object.entries(filters).filter(([, value]) => value);
  return `#/approvals?${new URLSearchParams(given)}`;
}

export function openSession(id) {
  location.hash = sessionHref(id);
}

export function currentRoute() {
  const [, name, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { ...Object.fromEntries(new URLSearchParams(query)), name };
}
