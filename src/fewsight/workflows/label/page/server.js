// Requests to the server.

/** The server did not answer, or is another one, which does not know this page. */
export class Disconnected extends Error {}

/** Return the server's answer, or null while it is still reading the images. */
export async function ask(action, body = {}) {
  let response;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch(`api/${action}`, { method: "POST", headers, body: JSON.stringify(body) });
  } catch {
    throw new Disconnected();
  }
  if (response.status === 403) throw new Disconnected();
  if (response.status === 503) return null;
  const answer = await response.json().catch(() => ({ error: "The server failed. Its terminal says why." }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}
