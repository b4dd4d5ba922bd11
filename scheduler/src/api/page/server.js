// Calls to the scheduler, with the key that was typed. The key is kept only until the page is left.

let key = "";

export function useKey(typed) {
  key = typed.trim();
}

export const hasKey = () => key !== "";

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { body, signal }) {
  if (/[^!-~]/.test(key)) throw new Refused(401, "a key has only visible ASCII characters");
  const headers = {};
  if (key) headers["x-api-key"] = key;
  if (body) headers["content-type"] = "application/json";
  const method = body ? "POST" : "GET";
  const request = { method, headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server does not answer");
  });
  if (response.ok) return response;
  const explained = await response.json().catch(() => null);
  throw new Refused(response.status, explained?.error?.message ?? `HTTP ${response.status}`);
}

// The JSON of each server-sent event.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the answer did");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
