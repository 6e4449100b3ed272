// Calling the server. Each error says in plain words what went wrong.

const PATIENCE_MS = 5000;
const PROXY = [502, 503, 504];

// Built on the bare origin, since fetch refuses an address that holds a password.
const address = (path) => new URL(path, location.origin + location.pathname);

export async function call(path, { body, signal = AbortSignal.timeout(PATIENCE_MS) } = {}) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path), { ...post, signal }).catch((error) => {
    throw new Error(error.name === "TimeoutError" ? "Not responding" : "Cannot reach the server");
  });
  if (response.ok) return response;
  const own = await response.json().then((answer) => answer.error?.message, () => null);
  const proxy = `A proxy answered ${response.status}: TipGuard behind it is stopped, starting or too slow`;
  throw new Error(own ?? (PROXY.includes(response.status) ? proxy : `The answer was ${response.status}`));
}

export const get = async (path, query = {}, options = {}) => (await call(`${path}?${new URLSearchParams(query)}`, options)).json();
