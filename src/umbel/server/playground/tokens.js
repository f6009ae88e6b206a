// The element of each token in the tree. It holds the token's real text, so a selection copies that.

import { element, marked } from "./dom.js";
import { characters, escaped, percent } from "./text.js";

const LONGEST_WORD = 5; // tokens
const LONGEST_TOKEN = 16; // characters; a longer one may wrap

export class Tokens {
  #spanOf = new WeakMap();
  #breakOf = new WeakMap();
  #nodeOf = new WeakMap();

  span(node) {
    return this.#spanOf.get(node);
  }

  node(target) {
    return this.#nodeOf.get(target.closest(".token"));
  }

  /** The elements of a run, brought up to date. */
  of(nodes) {
    return nodes.flatMap((node, index) => {
      const span = this.span(node) ?? this.#made(node);
      const next = nodes[index + 1];
      const isLast = !next;
      span.classList.toggle("dropped", node.dropped);
      span.classList.toggle("picked", node.picked);
      // Part of a character is a tick under that, unless the run ends before it is whole.
      span.classList.toggle("piece", !node.text && node.unfinished.length > 0 && !isLast);
      span.classList.toggle("cut", node.unfinished.length > 0 && isLast);
      span.classList.toggle("twin", index === 0 && hasTwin(node));
      // A lone space before a word, as numbers have, needs no sign.
      span.classList.toggle("plain", node.text === " " && !isLast && !/^\s/.test(next.text));
      return mayWrapBefore(node) ? [this.#break(node), span] : [span];
    });
  }

  #break(node) {
    if (!this.#breakOf.has(node))
      this.#breakOf.set(node, element("wbr", node.text.startsWith(" ") ? "gap" : ""));
    return this.#breakOf.get(node);
  }

  #made(node) {
    const { special, bytes, logprob } = node.token;
    const span = element("span", "token");
    if (special) span.append(characters(bytes).text);
    else span.append(...marked(node.text));
    span.classList.toggle("special", Boolean(special));
    span.classList.toggle("long", node.text.length > LONGEST_TOKEN);
    span.style.setProperty("--surprise", node.surprise.toFixed(3));
    if (node.unfinished.length) {
      span.dataset.bytes = escaped(node.unfinished);
      span.style.setProperty("--before", node.parent.text ? 0 : node.parent.unfinished.length);
      span.setAttribute("aria-label", node.text + span.dataset.bytes);
    }
    span.title = percent(logprob);
    span.tabIndex = -1;
    span.setAttribute("role", "button");
    span.setAttribute("aria-haspopup", "dialog");
    this.#spanOf.set(node, span);
    this.#nodeOf.set(span, node);
    return span;
  }
}

/** Whether only its space tells it from a token beside it. */
function hasTwin({ text, parent }) {
  return /^ \S/.test(text) && parent.children.some((other) => other.text === text.slice(1));
}

/** If it starts a word, or the word has grown long. Never inside a character. */
function mayWrapBefore(node) {
  if (node.parent.unfinished.length) return false;
  const joined = (each) => /^[\p{L}\p{M}\p{N}\p{P}]/u.test(each.text);
  let length = 0;
  for (let each = node; each.parent && joined(each) && length < LONGEST_WORD; each = each.parent)
    length++;
  return length === 0 || length === LONGEST_WORD;
}
