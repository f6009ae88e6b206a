// The tokens that have grown from one prompt. Sequences share nodes until they part.

import { characters, percent } from "./text.js";

const PROMPT_LINES = 8;
const PROMPT_CHARACTERS = 120;

export class Node {
  children = [];
  // `Tree.review` sets these.
  dropped = false; // beam search gave it up
  picked = false; // the user chose it
  rank = 0; // among the scored ends, if it is one
  bestRank = Infinity; // of those that it leads to
  note = ""; // shown after it, where a sequence ends

  /** A token has an `id`, `bytes`, a `logprob`, and the `top` tokens at its position. */
  constructor(parent = null, token = null) {
    this.parent = parent;
    this.token = token;
    this.depth = parent ? parent.depth + 1 : 0;
    this.logprob = parent ? parent.logprob + token.logprob : 0; // of its whole path
    // A character can span tokens. It belongs to the one that completes it.
    const bytes = [...(parent?.unfinished ?? []), ...(token && !token.special ? token.bytes : [])];
    ({ text: this.text, unfinished: this.unfinished } = characters(bytes));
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

  /** From 0, at certainty, to 1, at one chance in a hundred. */
  get surprise() {
    return Math.min(-this.token.logprob / Math.log(100), 1);
  }

  /** The children that lead to the best ends come first, and then the likeliest. */
  forks(showDropped) {
    return this.children
      .filter((child) => showDropped || !child.dropped)
      .sort((a, b) => a.bestRank - b.bestRank || b.token.logprob - a.token.logprob);
  }

  /** The run of nodes from this one to where a sequence ends or forks. The root's is empty. */
  run(showDropped) {
    const nodes = this.parent ? [this] : [];
    let forks = this.forks(showDropped);
    while (this.parent && forks.length === 1 && !nodes.at(-1).note) {
      nodes.push(forks[0]);
      forks = forks[0].forks(showDropped);
    }
    return { nodes, forks };
  }
}

export class Tree {
  root = new Node();
  growths = [];
  opening = null; // how the text joins the prompt, as the server says with the first token
  address = null; // the fragment that it was last read from or written to

  /** The `setting` holds for the whole tree. Each of the `plans` is a request that grows it. */
  constructor({ model, setting, plans }) {
    Object.assign(this, { model, setting, plans });
  }

  /** All that it takes to grow this tree again. */
  get recipe() {
    return { model: this.model, setting: this.setting, plans: this.plans };
  }

  get seed() {
    return this.plans.find((plan) => plan.options.seed)?.options.seed;
  }

  /** Parents come before their children. */
  get nodes() {
    const nodes = [this.root];
    for (const node of nodes) nodes.push(...node.children);
    return nodes;
  }

  /** Without any end that the first tokens spell again. */
  get prompt() {
    const { prompt } = this.setting;
    return prompt.slice(0, Math.max(prompt.length - (this.opening?.overlap.length ?? 0), 0));
  }

  /** As much of the prompt's end as a picture has room for. */
  get excerpt() {
    const last = [...this.prompt].slice(-PROMPT_CHARACTERS).join("");
    const text = last.split("\n").slice(-PROMPT_LINES).join("\n");
    return { text, isCut: text !== this.prompt };
  }

  /** The options of the first search or scoring, if there is one. They score every end. */
  get scoring() {
    return this.plans.find((plan) => plan.options.method !== "samples")?.options;
  }

  score(node) {
    return node.logprob / node.depth ** Number(this.scoring.length_penalty ?? 0);
  }

  /** What the tokens up to a node say. */
  textTo(node) {
    const text = node.path.map((each) => each.text).join("");
    return this.opening.adds_space ? text.replace(/^ /, "") : text;
  }

  /** The node at these token ids, whose last may so far be only an alternative. */
  find(path) {
    if (!path.length) return this.root;
    const parent = path.slice(0, -1).reduce((node, id) => node?.child(id), this.root);
    for (const { token } of parent?.children ?? []) {
      const found = [token, ...token.top].find(({ id }) => id === path.at(-1));
      if (found) return parent.grow({ ...found, top: token.top });
    }
    return null;
  }

  /** Forget a growth that gave nothing. */
  withdraw(growth) {
    const { plan, start, ownsStart } = growth;
    this.plans = this.plans.filter((each) => each !== plan);
    this.growths = this.growths.filter((each) => each !== growth);
    if (ownsStart && !start.children.length && !this.growths.some((each) => each.start === start))
      start.parent.children = start.parent.children.filter((child) => child !== start);
  }

  /** Mark the nodes as the growths now stand. The order in which those ran makes no difference. */
  review() {
    const { nodes, growths } = this;
    for (const node of nodes)
      Object.assign(node, { dropped: true, picked: false, rank: 0, bestRank: Infinity, note: "" });
    for (const { start, ends } of growths) {
      start.picked = true;
      for (let node of [start, ...ends])
        for (; node?.dropped; node = node.parent) node.dropped = false;
    }
    const done = growths.filter((growth) => !growth.isRunning);
    if (this.scoring) this.#rank(done, nodes);
    else
      for (const [end, samples] of Map.groupBy(done[0]?.ends ?? [], (end) => end))
        if (samples.length > 1) end.note = `${samples.length} samples`;
    for (const end of new Set(done.flatMap((growth) => growth.unmatched)))
      if (!end.children.length) end.note += `${end.note && " · "}out of tokens`;
  }

  #rank(done, nodes) {
    const endsOf = (growths) =>
      new Set(growths.flatMap(({ ends }) => ends).filter((n) => n.parent));
    const name = this.scoring.method === "score" ? "log p" : "score";
    const scoreOf = (node) => `${name} ${this.score(node).toPrecision(4).replaceAll("-", "−")}`;
    const ends = [...endsOf(done)].sort((a, b) => this.score(b) - this.score(a));
    ends.forEach((end, index) => {
      end.rank = index + 1;
      end.note = `#${end.rank} · ${scoreOf(end)}`;
      for (let node = end; node?.bestRank > end.rank; node = node.parent) node.bestRank = end.rank;
    });
    for (const node of nodes) if (node.dropped && !node.children.length) node.note = scoreOf(node);

    const given = [...endsOf(done.filter(({ plan }) => plan.options.method === "score"))];
    const most = Math.max(...given.map((end) => end.logprob));
    const total = given.reduce((sum, end) => sum + Math.exp(end.logprob - most), 0);
    for (const end of given)
      end.note += ` · share ${percent(end.logprob - most - Math.log(total))}`;
  }
}
