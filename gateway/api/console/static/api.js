// Calls the gateway with the keys that the user has given. Paths are relative, so that the pages
// also work under a proxy's prefix.

import { find } from "./dom.js";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const storedKey = (kind) => sessionStorage.getItem(`splitserve-${kind}-key`) ?? "";

/** Connect the form for keys, and call `onChange` whenever it is sent. */
export function watchKeys(onChange) {
  const form = find("#keys form");
  const inputs = form.querySelectorAll("input");
  for (const input of inputs) {
    input.value = storedKey(input.name);
  }
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    for (const input of inputs) {
      sessionStorage.setItem(`splitserve-${input.name}-key`, input.value.trim());
    }
    onChange();
  });
}

/** Return the response to a request, or throw the server's error. `key` is "api" or "admin". */
async function call(path, key, options = {}) {
  const secret = storedKey(key) || storedKey("api");
  const headers = secret ? { authorization: `Bearer ${secret}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) {
    return response;
  }
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error?.message ?? `status ${response.status}`);
}

export async function getJson(path, key = "api") {
  const response = await call(path, key, { signal: AbortSignal.timeout(10_000) });
  return response.json();
}

/** Post a body, and yield the JSON of each server-sent event. */
export async function* streamEvents(path, body, signal) {
  const response = await call(path, "api", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") {
        return;
      }
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) {
        throw new ApiError(response.status, event.error.message);
      }
      yield event;
    }
  }
  throw new Error("the connection closed before the reply's end");
}
