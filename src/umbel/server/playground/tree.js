// The tokens that have grown from one prompt. Sequences share nodes until they part.

export class Node {
  children = [];
  dropped = false; // beam search gave it up
  picked = false; // the user chose it
  note = ""; // shown after it, where a sequence ends

  /** A token has an `id`, `bytes`, a `logprob`, and the `top` tokens at its position. */
  constructor(parent = null, token = null) {
    this.parent = parent;
    this.token = token;
    this.depth = parent ? parent.depth + 1 : 0;
    // A character can span tokens. It belongs to the one that completes it.
    const bytes = [...(parent?.unfinished ?? []), ...(token && !token.special ? token.bytes : [])];
    const whole = bytes.length - unfinishedLength(bytes);
    this.text = decode(bytes.slice(0, whole));
    this.unfinished = bytes.slice(whole);
  }

  child(id) {
    return this.children.find((child) => child.token.id === id);
  }

  /** The child with this token, which is made if it is new. */
  grow(token) {
    return this.child(token.id) ?? this.children[this.children.push(new Node(this, token)) - 1];
  }

  /** The nodes from the first token to this one. */
  get path() {
    const nodes = [];
    for (let node = this; node.parent; node = node.parent) nodes.push(node);
    return nodes.reverse();
  }
}

/** One request's branches, as they grow from a node. */
export class Growth {
  tokens = 0;
  #start;
  #isSearch;
  #tips = new Map(); // by the server's branch number
  #own = new Set(); // the nodes that no earlier request had kept

  constructor(start, isSearch) {
    this.#start = start;
    this.#isSearch = isSearch;
  }

  /** A sample keeps its branch number. A beam has a new one at each step, and names its parent. */
  add(steps) {
    for (const { branch, parent, tokens } of steps) {
      let node = this.#tips.get(branch) ?? this.#tips.get(parent) ?? this.#start;
      for (const token of tokens) {
        const isNew = node.child(token.id)?.dropped ?? true;
        node = node.grow(token);
        node.dropped = false;
        if (isNew) this.#own.add(node);
        this.tokens += 1;
      }
      this.#tips.set(branch, node);
    }
    if (!this.#isSearch) return;
    // The last step may have come only in part, so the one before it still counts.
    const tips = [...this.#tips.values()];
    const depth = tips.reduce((deepest, node) => Math.max(deepest, node.depth), 0);
    this.#keepOnly(tips.filter((node) => node.depth >= depth - 1 || node.token.end));
  }

  finish(completions) {
    const ends = completions.map(({ tokens }) =>
      tokens.reduce((node, id) => node.child(id), this.#start),
    );
    if (this.#isSearch) this.#keepOnly(ends);
    if (this.#start.parent) return; // its score would leave out the tokens before its start
    ends.forEach((node, index) => {
      const copies = ends.filter((end) => end === node).length;
      const score = completions[index].score.toFixed(2).replace("-", "−");
      if (this.#isSearch) node.note = `#${index + 1} · score ${score}`;
      else if (copies > 1) node.note = `${copies} samples`;
    });
  }

  #keepOnly(ends) {
    for (const node of this.#own) node.dropped = !node.picked;
    // Children come after their parents in the set. What the user has grown since stays too.
    for (const node of ends) node.dropped = false;
    for (const node of [...this.#own].reverse()) {
      if (node.children.some((child) => !child.dropped)) node.dropped = false;
    }
  }
}

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
const decode = (bytes) => decoder.decode(new Uint8Array(bytes));

/** How many of the last bytes start a character without finishing it. */
function unfinishedLength(bytes) {
  for (let back = 1; back <= Math.min(3, bytes.length); back++) {
    const leadingOnes = Math.clz32(~(bytes.at(-back) << 24));
    if (leadingOnes !== 1) return leadingOnes > back ? back : 0;
  }
  return 0;
}

/** Text with its line breaks and other control characters made visible. */
export function visible(text) {
  const sign = (character) => String.fromCharCode(0x2400 + character.charCodeAt(0));
  return text
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥")
    .replace(/[\0-\x1f]/g, sign);
}

/** A token on its own. One that is only part of a character shows its bytes. */
export function spelling({ bytes }) {
  const text = decode(bytes);
  const escape = (byte) => `\\x${byte.toString(16).padStart(2, "0")}`;
  return text.includes("\ufffd") ? bytes.map(escape).join("") : visible(text);
}

export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(value < 9.95 ? 1 : 0)}%`;
}
