// The broadcast routes without the client, which hides statuses and sends no batches.

/** Resolves with the status, and the body if there is one. */
export async function post(server, path, token, body, headers = {}) {
  const response = await fetch(`${server.url}/api/broadcast${path}`, {
    method: "POST",
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json", ...headers },
    body: JSON.stringify(body),
  });
  const text = await response.text();
  return text ? [response.status, JSON.parse(text)] : [response.status];
}
