// The list of what else the model might have written in a token's place.

import { element } from "./dom.js";
import { canCopy, copy } from "./notices.js";
import { percent, spelling } from "./text.js";

const MARGIN = 8; // pixels

export class Alternatives {
  #dialog;
  #anchor = null;
  #text = "";

  constructor(dialog) {
    this.#dialog = dialog;
    const copyButton = dialog.querySelector(".quiet");
    copyButton.hidden = !canCopy;
    copyButton.addEventListener("click", () => {
      copy(this.#text, "text");
      this.close();
    });
    dialog.addEventListener("click", (event) => event.target === dialog && this.close());
    dialog.addEventListener("cancel", () => this.close());
    dialog.addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step) return;
      const buttons = [...dialog.querySelectorAll("button:not([hidden])")];
      buttons.at((buttons.indexOf(document.activeElement) + step) % buttons.length).focus();
      event.preventDefault();
    });
  }

  /** Beside `anchor`. `text` is what leads up to the node, and `pick(token)` gets the choice. */
  open(node, anchor, { title, text, pick }) {
    const { id, top } = node.token;
    const tokens = top.some((token) => token.id === id) ? top : [...top, node.token];
    const spellings = tokens.map((token) => spelling(token, node.parent.unfinished));
    const items = tokens.map((token, index) => {
      // A vocabulary can have one text twice, and only the ids tell those apart.
      const parts = spellings[index];
      const isShared = spellings.filter((other) => `${other}` === `${parts}`).length > 1;
      const label = isShared || !parts.length ? [...parts, [` id ${token.id}`, true]] : parts;
      const button = option(label, token.logprob, token.id === id);
      button.addEventListener("click", () => {
        this.close();
        pick({ ...token, top });
      });
      const item = element("li");
      item.append(button);
      return item;
    });
    this.#dialog.querySelector("ul").replaceChildren(...items);
    this.#dialog.querySelector("h2").textContent = title;
    this.#text = text;
    this.#anchor = anchor;
    anchor.classList.add("open");
    this.#dialog.showModal();
    this.#place(anchor.getBoundingClientRect());
    this.#dialog.querySelector("[aria-current=true]").focus();
  }

  close() {
    if (!this.#dialog.open) return;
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

function option(label, logprob, isTaken) {
  const [button, text, bar] = [element("button", "option"), element("bdi"), element("i")];
  text.append(...label.map(([part, isSign]) => (isSign ? element("span", "sign", part) : part)));
  bar.style.setProperty("--probability", Math.exp(logprob).toFixed(4));
  button.setAttribute("aria-current", isTaken);
  button.append(text, bar, element("span", "percent", percent(logprob)));
  return button;
}
