// Draws a tree, and moves the focus through it.

import { arrange, element, marked } from "./dom.js";
import { drawStems } from "./stems.js";
import { Tokens } from "./tokens.js";

const SPACE_FOR_COLUMNS = 720; // pixels
const LAYOUTS = ["roomy", "tight", "outline"]; // the first that fits is taken

export class TreeView {
  showDropped = false;
  #box;
  #tree = null;
  #prompt = null;
  #current = null; // the one token that Tab reaches
  #lit = null; // the token whose stems stand out
  #layout = 0; // of `LAYOUTS`
  #frame = 0;
  #stems = [];
  #shown = []; // nodes, in reading order
  #tokens = new Tokens();
  #branchOf = new WeakMap();

  /** `choose(node, element)` is called for a token that is clicked or entered. */
  constructor(box, choose) {
    this.#box = box;
    const onToken = (type, action) =>
      box.addEventListener(type, (event) => {
        const node = this.#tokens.node(event.target);
        if (node) action(node, event);
      });
    onToken("click", (node) => {
      // A drag that selects text ends in a click too.
      if (getSelection().isCollapsed || !box.contains(getSelection().anchorNode))
        choose(node, this.#tokens.span(node));
    });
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
    addEventListener("resize", () => this.draw({ afresh: true }));
  }

  /** Null shows none. */
  plant(tree) {
    this.#tree = tree;
    this.#current = this.#lit = null;
    this.#layout = 0;
    this.#box.hidden = !tree;
    if (!tree) return;
    const { text, isCut } = tree.excerpt;
    this.#prompt = element("span", "excerpt");
    this.#prompt.append(...marked(text));
    this.#prompt.classList.toggle("cut", isCut);
    this.#prompt.classList.toggle("lines", text.includes("\n"));
    this.redraw();
  }

  /** At the next frame. */
  redraw() {
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  /** Unless `afresh`, it goes back to no wider layout, so that it does not flicker. */
  draw({ afresh = false } = {}) {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (!this.#tree) return;
    const hadFocus = this.#box.contains(document.activeElement);
    this.#tree.review();
    this.#stems = [];
    this.#shown = [];
    arrange(this.#box, [this.#box.querySelector("svg"), this.#branch(this.#tree.root).box]);
    const shown = new Set(this.#shown);
    this.#makeCurrent(this.#current?.path.findLast((node) => shown.has(node)) ?? this.#shown[0]);
    if (hadFocus) this.#tokens.span(this.#current)?.focus({ preventScroll: true });

    if (afresh) this.#layout = 0;
    this.#fit();
    this.#drawStems();
  }

  showWinner() {
    this.#box.querySelector(".note.best")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  focus(node) {
    this.#tokens.span(node)?.focus();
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

  #fit() {
    const room = this.#box.parentElement.clientWidth;
    const last = LAYOUTS.length - 1;
    if (room <= SPACE_FOR_COLUMNS) this.#layout = last;
    for (; ; this.#layout++) {
      this.#box.className = LAYOUTS[this.#layout];
      if (this.#layout === last || this.#box.scrollWidth <= room) return;
    }
  }

  #children(node) {
    return node.forks(this.showDropped);
  }

  #makeCurrent(node) {
    this.#tokens.span(this.#current)?.setAttribute("tabindex", -1);
    this.#tokens.span(node)?.setAttribute("tabindex", 0);
    this.#current = node;
  }

  #drawStems() {
    const lit = new Set(this.#lit?.path);
    const kind = (node) =>
      lit.has(node) ? "lit" : node.bestRank === 1 ? "best" : node.dropped ? "dropped" : "";
    const stems = this.#stems.map((stem) => ({ ...stem, kind: kind(stem.node) }));
    drawStems(this.#box.querySelector("svg"), stems, LAYOUTS[this.#layout] === "outline");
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
    const { nodes, forks: children } = first.run(this.showDropped);
    this.#shown.push(...nodes);
    const last = nodes.at(-1);
    const note = last?.note
      ? [element("span", last.rank === 1 ? "note best" : "note", last.note)]
      : [];
    arrange(run, last ? [...this.#tokens.of(nodes), ...note] : [this.#prompt]);
    if (!children.length) run.style.setProperty("--characters", run.textContent.length);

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
}
