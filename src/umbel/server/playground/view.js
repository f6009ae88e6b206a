// Draws a tree, and moves the focus through it.

import { arrange, element } from "./dom.js";
import { drawStems } from "./stems.js";
import { percent, spelling, visible } from "./tree.js";

const PROMPT_SHOWN = 120; // characters, from its end
const LONGEST_WORD = 5; // tokens
const LONGEST_TOKEN = 16; // characters; a longer one may wrap
const SPACE_FOR_COLUMNS = 720; // pixels
const WIDEST = 1.25; // screens; a wider tree becomes an outline

export class TreeView {
  showDropped = false;
  #box;
  #root = null;
  #prompt = null;
  #current = null; // the one token that Tab reaches
  #lit = null; // the token whose stems stand out
  #isOutline = false;
  #frame = 0;
  #stems = [];
  #shown = []; // nodes, in reading order
  #tokenOf = new WeakMap();
  #breakOf = new WeakMap();
  #branchOf = new WeakMap();
  #nodeOf = new WeakMap();

  /** `choose(node, element)` is called for a token that is clicked or entered. */
  constructor(box, choose) {
    this.#box = box;
    const onToken = (type, action) =>
      box.addEventListener(type, (event) => {
        const node = this.#nodeOf.get(event.target);
        if (node) action(node, event);
      });
    onToken("click", (node, event) => choose(node, event.target));
    onToken("focusin", (node) => {
      this.#makeCurrent(node);
      this.#lit = node;
      this.#drawStems();
    });
    onToken("keydown", (node, event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key === "Enter" || event.key === " ") choose(node, event.target);
      else if (event.key in this.#moves) this.focus(this.#moves[event.key](node) ?? node);
      else return;
      event.preventDefault();
    });
    addEventListener("resize", () => this.redraw({ afresh: true }));
  }

  plant(root, prompt) {
    const characters = [...prompt];
    const end =
      (characters.length > PROMPT_SHOWN ? "…" : "") + characters.slice(-PROMPT_SHOWN).join("");
    this.#prompt = element("span", "", visible(end) || "(no prompt)");
    this.#root = root;
    this.#current = this.#lit = null;
    this.#box.hidden = false;
    this.redraw({ afresh: true });
  }

  /** At the next frame. Unless `afresh`, an outline stays one, so that it does not flicker. */
  redraw({ afresh = false } = {}) {
    if (afresh) this.#isOutline = false;
    if (this.#root) this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const hadFocus = this.#box.contains(document.activeElement);
    this.#stems = [];
    this.#shown = [];
    arrange(this.#box, [this.#box.querySelector("svg"), this.#branch(this.#root).box]);
    const shown = new Set(this.#shown);
    this.#makeCurrent(this.#current?.path.findLast((node) => shown.has(node)) ?? this.#shown[0]);
    if (hadFocus) this.#tokenOf.get(this.#current)?.focus({ preventScroll: true });

    const room = this.#box.parentElement.clientWidth;
    this.#box.classList.toggle("outline", this.#isOutline);
    this.#isOutline ||= room <= SPACE_FOR_COLUMNS || this.#box.scrollWidth > WIDEST * room;
    this.#box.classList.toggle("outline", this.#isOutline);
    this.#drawStems();
  }

  focus(node) {
    this.#tokenOf.get(node)?.focus();
  }

  #moves = {
    ArrowLeft: (node) => (node.depth > 1 ? node.parent : null),
    ArrowRight: (node) => this.#children(node)[0],
    ArrowUp: (node) => this.#beside(node, -1),
    ArrowDown: (node) => this.#beside(node, 1),
    Home: (node) => node.path[0],
    End: (node) => {
      while (this.#children(node).length) node = this.#children(node)[0];
      return node;
    },
  };

  /** The next token at the same depth, where a branch that is shorter offers its last. */
  #beside(node, step) {
    const isLevel = (other) =>
      other.depth === node.depth || (other.depth < node.depth && !this.#children(other).length);
    const level = this.#shown.filter(isLevel);
    return level[level.indexOf(node) + step];
  }

  /** Likeliest first. */
  #children(node) {
    const children = node.children.filter((child) => this.showDropped || !child.dropped);
    return children.sort((a, b) => b.token.logprob - a.token.logprob);
  }

  #makeCurrent(node) {
    this.#tokenOf.get(this.#current)?.setAttribute("tabindex", -1);
    this.#tokenOf.get(node)?.setAttribute("tabindex", 0);
    this.#current = node;
  }

  #drawStems() {
    const lit = new Set(this.#lit?.path);
    const kind = (node) => (lit.has(node) ? "lit" : node.dropped ? "dropped" : "");
    const stems = this.#stems.map((stem) => ({ ...stem, kind: kind(stem.node) }));
    drawStems(this.#box.querySelector("svg"), stems, this.#isOutline);
  }

  /** The run of tokens that starts at `first`, and all that grows from it. */
  #branch(first) {
    if (!this.#branchOf.has(first)) {
      const parts = {
        box: element("div", "branch"),
        run: element("div", "run"),
        forks: element("div", "forks"),
      };
      parts.box.append(parts.run, parts.forks);
      parts.box.setAttribute("role", "group");
      this.#branchOf.set(first, parts);
    }
    const { box, run, forks } = this.#branchOf.get(first);
    const nodes = first.parent ? [first] : [];
    let children = this.#children(first);
    while (first.parent && children.length === 1 && !nodes.at(-1).note) {
      nodes.push(children[0]);
      children = this.#children(children[0]);
    }
    this.#shown.push(...nodes);
    const note = nodes.at(-1)?.note ? [element("span", "note", nodes.at(-1).note)] : [];
    arrange(
      run,
      first.parent ? [...nodes.flatMap((node) => this.#words(node)), ...note] : [this.#prompt],
    );

    const branches = children.map((child) => ({ node: child, ...this.#branch(child) }));
    arrange(
      forks,
      branches.map((branch) => branch.box),
    );
    for (const { node, run: to, leaves } of branches)
      this.#stems.push({ node, from: run, to, leaves });
    box.classList.toggle("root", !first.parent);
    box.classList.toggle("leaf", !children.length);
    box.classList.toggle("dropped", first.dropped);
    const leaves = branches.reduce(
      (sum, branch) => sum + (branch.node.dropped ? 0 : branch.leaves),
      0,
    );
    return { box, run, leaves: leaves || 1 };
  }

  /** Its token, after a place to wrap if it starts a word, or the word has grown long. */
  #words(node) {
    const joined = (each) =>
      /^[\p{L}\p{M}\p{N}\p{P}]/u.test(each.text) && !each.parent.text.endsWith("\n");
    let length = 0;
    for (let each = node; each.parent && joined(each) && length < LONGEST_WORD; each = each.parent)
      length++;
    if (length > 0 && length < LONGEST_WORD) return [this.#token(node)];
    if (!this.#breakOf.has(node))
      this.#breakOf.set(node, element("wbr", node.text.startsWith(" ") ? "space" : ""));
    return [this.#breakOf.get(node), this.#token(node)];
  }

  #token(node) {
    if (!this.#tokenOf.has(node)) {
      const { special, logprob } = node.token;
      const span = element(
        "span",
        "token",
        special ? spelling(node.token) : visible(node.text) || "·",
      );
      span.classList.toggle("special", Boolean(special));
      span.classList.toggle("long", node.text.length > LONGEST_TOKEN);
      span.style.setProperty("--surprise", Math.min(-logprob / Math.log(100), 1).toFixed(3));
      span.title = percent(logprob);
      span.tabIndex = -1;
      span.setAttribute("role", "button");
      span.setAttribute("aria-haspopup", "dialog");
      this.#tokenOf.set(node, span);
      this.#nodeOf.set(span, node);
    }
    const span = this.#tokenOf.get(node);
    span.classList.toggle("dropped", node.dropped);
    span.classList.toggle("picked", node.picked);
    return span;
  }
}
