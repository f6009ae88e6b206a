// The list of what else the model might have written in a token's place.

import { element } from "./dom.js";
import { percent, spelling } from "./tree.js";

const MARGIN = 8; // pixels

export class Alternatives {
  #dialog;
  #anchor = null;
  #text = "";

  constructor(dialog) {
    this.#dialog = dialog;
    const copy = dialog.querySelector(".quiet");
    copy.hidden = !navigator.clipboard; // browsers keep it for HTTPS and loopback
    copy.addEventListener("click", () => {
      navigator.clipboard.writeText(this.#text);
      this.#close();
    });
    dialog.addEventListener("click", (event) => event.target === dialog && this.#close());
    dialog.addEventListener("cancel", () => this.#close());
    dialog.addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step) return;
      const buttons = [...dialog.querySelectorAll("button:not([hidden])")];
      buttons.at((buttons.indexOf(document.activeElement) + step) % buttons.length).focus();
      event.preventDefault();
    });
  }

  /** Beside `anchor`. `text` is what leads up to the node, and `pick(token)` gets the choice. */
  open(node, anchor, text, pick) {
    const { id, top } = node.token;
    const tokens = top.some((token) => token.id === id) ? top : [...top, node.token];
    const items = tokens.map((token) => {
      const button = option(token, token.id === id);
      button.addEventListener("click", () => {
        this.#close();
        pick({ ...token, top });
      });
      const item = element("li");
      item.append(button);
      return item;
    });
    this.#dialog.querySelector("ul").replaceChildren(...items);
    this.#text = text;
    this.#anchor = anchor;
    anchor.classList.add("open");
    this.#dialog.showModal();
    this.#place(anchor.getBoundingClientRect());
    this.#dialog.querySelector("[aria-current=true]").focus();
  }

  #close() {
    this.#dialog.close();
    this.#anchor.classList.remove("open");
    this.#anchor.focus({ preventScroll: true });
  }

  #place(token) {
    const { width, height } = this.#dialog.getBoundingClientRect();
    const fitsBelow = token.bottom + height + 2 * MARGIN < innerHeight;
    const top = fitsBelow ? token.bottom + MARGIN : token.top - height - MARGIN;
    const left = Math.min(token.left - MARGIN, innerWidth - width - MARGIN);
    this.#dialog.style.top = `${Math.max(top, MARGIN)}px`;
    this.#dialog.style.left = `${Math.max(left, MARGIN)}px`;
  }
}

function option(token, isTaken) {
  const [button, bar] = [element("button", "option"), element("i")];
  const text = spelling(token);
  bar.style.setProperty("--probability", Math.exp(token.logprob).toFixed(4));
  button.setAttribute("aria-current", isTaken);
  button.append(
    element("bdi", "", text.trim() ? text : "␣".repeat(text.length)),
    bar,
    element("span", "", percent(token.logprob)),
  );
  return button;
}
