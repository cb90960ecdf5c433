// Requests to the server, and their failures in words for a reader.
// URLs are relative, so the page also works under a proxy's path prefix.

const PATIENCE_MS = 10_000;
const MAX_BODY_BYTES = 16 * 2 ** 20;

// `status` is that of the response, or 0 if the connection failed.
class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get isOutage() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

// The body may be a proxy's, and not JSON.
async function refusalOf(response) {
  const { status } = response;
  const body = await response.json().catch(() => null);
  const fallback = `The server, or a proxy in front of it, answered ${status}.`;
  return new ApiError(body?.error?.message ?? fallback, status);
}

async function* streamedChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let part; !(part = await read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      // An error in a stream has no status. Only an outage that is seen later makes it outdated.
      if (chunk.error) throw new ApiError(chunk.error.message, 503);
      yield chunk;
    }
  }
  throw new ApiError(`The connection to ${location.host} broke before the answer ended.`, 0);
}

class Api {
  #headers; // the key lives only here: never in a URL, a cookie or the browser's storage

  constructor(key) {
    this.#headers = key ? { Authorization: `Bearer ${key}` } : {};
  }

  get(path) {
    return this.#fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  }

  async post(path, fields, signal) {
    const body = JSON.stringify(fields);
    // The server would hang up during the upload, which a browser reports as a lost connection.
    if (new Blob([body]).size > MAX_BODY_BYTES) {
      throw new ApiError("With this message, the conversation passes a request's 16 MiB.", 413);
    }
    const headers = { "Content-Type": "application/json" };
    const response = await this.#fetch(path, { method: "POST", headers, body, signal });
    if (!response.ok) throw await refusalOf(response);
    return response;
  }

  async #fetch(path, options) {
    const headers = { ...options.headers, ...this.#headers };
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
      // A browser tells a script nothing more about a failed connection.
      const cause = error.name === "TimeoutError"
        ? `has not answered for ${PATIENCE_MS / 1000} s`
        : "cannot be reached: it has stopped, or the network is down";
      throw new ApiError(`The server at ${location.host} ${cause}.`, 0);
    });
    if (response.status !== 401) return response;
    throw new ApiError("The server wants another API key. Reload to give it.", 401);
  }
}
