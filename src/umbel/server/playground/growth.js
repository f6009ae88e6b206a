// One request's branches, as they grow from a node.

import { requestOptions } from "./form.js";

export class Growth {
  isRunning = true;
  tokens = 0;
  unmatched = []; // the ends at which the tokens ran out before the format was met
  controller = new AbortController();
  #tips = new Map(); // by the server's branch number
  #ends = null; // as the server gives them at last
  #taken = []; // tokens: of each sample or, in a search, of all

  /** A `plan` has the `path` to `start`, the form's `options`, and where it was `stopped`, if so. */
  constructor(tree, start, plan, { isReplay = false, ownsStart = false } = {}) {
    Object.assign(this, { tree, start, plan, isReplay, ownsStart });
    this.isSearch = plan.options.method === "beams";
    tree.growths.push(this);
  }

  /** Null for a branch that ends where it starts: at an end token, or as one more text to score. */
  get request() {
    const { tree, start, plan } = this;
    if (start.parent && (start.token.end || plan.options.method === "score")) return null;
    const prompt = tree.setting.token_healing ? tree.setting.prompt : tree.prompt;
    const options = requestOptions(plan);
    return { model: tree.model, ...tree.setting, prompt, ...options, path: plan.path };
  }

  /** A sample keeps its branch number. A beam has a new one at each step, and names its parent. */
  add(steps) {
    const { stopped } = this.plan;
    for (const { branch, parent, tokens } of steps) {
      const lane = this.isSearch ? 0 : branch;
      const taken = this.#taken[lane] ?? 0;
      const kept = stopped ? tokens.slice(0, (stopped[lane] ?? 0) - taken) : tokens;
      if (!kept.length) continue;
      const from = this.#tips.get(branch) ?? this.#tips.get(parent) ?? this.start;
      this.#tips.set(
        branch,
        kept.reduce((node, token) => node.grow(token), from),
      );
      this.#taken[lane] = taken + kept.length;
      this.tokens += kept.length;
    }
  }

  finish(completions) {
    if (this.plan.stopped) return; // on another server, it can end short of where it was stopped
    this.#ends = completions.map(({ tokens }) =>
      tokens.reduce((node, id) => node.child(id), this.start),
    );
    if ((this.plan.options.format ?? "any") !== "any")
      this.unmatched = this.#ends.filter((_, i) => completions[i].finish_reason === "length");
  }

  /** The plan keeps how far it came, so that the address grows no more than was seen. */
  stop() {
    if (!this.isReplay) this.plan.stopped = Array.from(this.#taken, (tokens) => tokens ?? 0);
    this.controller.abort();
  }

  /** Whether it has come again to where it was once stopped. */
  get isSpent() {
    return this.plan.stopped?.every((tokens, lane) => (this.#taken[lane] ?? 0) >= tokens) ?? false;
  }

  /** The last node of each sequence that it keeps, so far. */
  get ends() {
    if (this.#ends) return this.#ends;
    const tips = [...this.#tips.values()];
    if (!tips.length) return [this.start];
    if (!this.isSearch) return tips;
    // If the last step has come only in part, the one before it still counts.
    const depth = tips.reduce((deepest, node) => Math.max(deepest, node.depth), 0);
    const last = tips.filter((node) => node.depth === depth);
    const least = last.length < Number(this.plan.options.n) ? depth - 1 : depth;
    const extended = new Set(last.map((node) => node.parent));
    return tips.filter((node) => node.token.end || (node.depth >= least && !extended.has(node)));
  }
}
