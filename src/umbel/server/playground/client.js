// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

import { Refusal } from "./failures.js";

const CUT_OFF = "The server closed the connection before the end.";
const SILENT = "The server did not answer. Is it running?";

export class Client {
  key = "";

  /** The cards of the `base` model, and of the `adapters` that are served beside it. */
  async models() {
    const { data } = await (await this.#fetch("v1/models")).json();
    return {
      base: data.find((card) => !card.parent),
      adapters: data.filter((card) => card.parent),
    };
  }

  /** Yields the events of one generation. */
  async *grow(request, signal) {
    const body = JSON.stringify(request);
    const response = await this.#fetch("playground/grow", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      signal.throwIfAborted();
      if (done) throw new Refusal(CUT_OFF);
      const events = (unfinished + value).split("\n\n");
      unfinished = events.pop();
      for (const data of events.map((event) => event.slice("data: ".length))) {
        if (data === "[DONE]") return;
        const event = JSON.parse(data);
        if (event.error) throw refusal(event.error);
        yield event;
      }
    }
  }

  async #fetch(path, options = {}) {
    const headers = { "content-type": "application/json" };
    if (this.key) headers.authorization = `Bearer ${encodeKey(this.key)}`;
    const response = await fetch(path, { ...options, headers }).catch(() => null);
    if (!response) throw new Refusal(SILENT);
    if (response.ok) return response;
    const { status } = response;
    const body = await response.json().catch(() => null);
    if (body?.error?.message) throw refusal(body.error, status);
    // The answer is not Umbel's own.
    const failure = status >= 502 && status <= 504 ? "could not reach it" : "refused the request";
    throw new Refusal(
      `A proxy in front of the server ${failure} (status ${status}). Try again shortly.`,
      { status },
    );
  }
}

const refusal = ({ message, code, param }, status) => new Refusal(message, { status, code, param });

/** A real key is ASCII. Anything else must reach the server to be refused, not break `fetch`. */
const encodeKey = (key) => key.trim().replace(/[^!-~]/gu, " ");
