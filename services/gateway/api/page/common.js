// Whatever comes from the server enters the page through `element`, and so only as text.

const SVG_TAGS = new Set(["svg", "path", "line", "text"]);

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const number = (value) =>
  value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });

export const duration = (seconds) =>
  seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;

// Paths are relative, so the page works behind a prefix. A key's field shows once it is needed.
export async function call(path, keyId, options = {}) {
  const key = keyId && byId(keyId).value.trim();
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { signal: AbortSignal.timeout(5000), ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && keyId) {
    byId(keyId).hidden = false;
    throw new Error(`Enter the gateway's --${keyId}.`);
  }
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The gateway answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
