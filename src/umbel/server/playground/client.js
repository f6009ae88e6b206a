// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class Client {
  key = "";

  async model() {
    return (await (await this.#fetch("v1/models")).json()).data[0];
  }

  /** Yields the events of one generation. */
  async *grow(request, signal) {
    const body = JSON.stringify(request);
    const response = await this.#fetch("playground/grow", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const { value, done } = await reader.read();
      if (done) throw new Refusal("The server closed the connection before the end.");
      const events = (unfinished + value).split("\n\n");
      unfinished = events.pop();
      for (const data of events.map((event) => event.slice("data: ".length))) {
        if (data === "[DONE]") return;
        const event = JSON.parse(data);
        if (event.error) throw new Refusal(event.error.message);
        yield event;
      }
    }
  }

  async #fetch(path, options = {}) {
    const headers = { "content-type": "application/json" };
    if (this.key) headers.authorization = `Bearer ${encodeKey(this.key)}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
    throw new Refusal(message, response.status);
  }
}

/** A real key is ASCII. Anything else must reach the server to be refused, not break `fetch`. */
const encodeKey = (key) => key.trim().replace(/[^!-~]/gu, " ");
