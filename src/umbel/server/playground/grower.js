// Runs the requests that grow a tree, and keeps the address in step with it.

import { toFragment } from "./address.js";
import { Refusal } from "./failures.js";
import { Growth } from "./growth.js";
import { count } from "./text.js";
import { Tree } from "./tree.js";

const SEEDS = 1e9; // a fresh one is short enough to read out
const HEALING_HINT = " · The prompt ends in a space: try “Heal the last token”, under More";

export class Grower {
  tree = null; // the one that is shown. A new one takes its place only with its first token.
  saved = Promise.resolve(); // the address is up to date
  #client;
  #page;
  #running = new Set();

  /** The `page` is told when a tree is `planted`, has `changed`, has `settled`, or was `saved`; of
   * `progress`; and of what `failed`. */
  constructor(client, page) {
    this.#client = client;
    this.#page = page;
  }

  get isBusy() {
    return this.#running.size > 0;
  }

  /** Of the tree that is on its way, or else of the one that is shown. */
  get seed() {
    return ([...this.#running].at(-1)?.tree ?? this.tree)?.seed;
  }

  plant(model, setting, options) {
    this.stop();
    const tree = new Tree({ model, setting, plans: [planOf([], options)] });
    this.#run(new Growth(tree, tree.root, tree.plans[0]));
  }

  /** Returns the node that the branch starts with. */
  branch(parent, token, options) {
    const { tree } = this;
    const ownsStart = !parent.child(token.id);
    const start = parent.grow(token);
    const plan = planOf(start.path, options);
    tree.plans.push(plan);
    this.#save();
    this.#run(new Growth(tree, start, plan, { ownsStart }));
    return start;
  }

  /** From the recipe that `address` held, a request at a time. */
  async regrow(recipe, address) {
    const tree = Object.assign(new Tree(recipe), { address });
    let lost = 0;
    for (const plan of [...tree.plans]) {
      const start = tree.find(plan.path);
      if (!start) lost += 1;
      else if (!(await this.#run(new Growth(tree, start, plan, { isReplay: true })))) return;
    }
    if (!lost) return;
    const branches = count(lost, "branch", "branches");
    this.#page.failed(
      new Refusal(`This server gives other tokens, so ${branches} could not grow.`),
    );
  }

  stop() {
    const isShown = [...this.#running].some((growth) => growth.tree === this.tree);
    for (const growth of this.#running) growth.stop();
    if (isShown) this.#save();
  }

  /** The address has moved on, so what was growing is not saved to it. */
  abandon() {
    for (const growth of this.#running) growth.controller.abort();
  }

  /** Whether it came to its end. */
  async #run(growth) {
    let [outcome, failure] = ["", null];
    this.#running.add(growth);
    this.#page.progress("Growing…");
    try {
      outcome = await this.#receive(growth);
    } catch (error) {
      if (growth.controller.signal.aborted) outcome = "Stopped";
      else failure = error;
    }
    const isWhole = !failure && !growth.controller.signal.aborted;
    growth.controller.abort(); // for one that left off early
    growth.isRunning = false;
    this.#running.delete(growth);
    if (failure && growth.start.parent && !growth.tokens && !growth.isReplay) {
      growth.tree.withdraw(growth);
      this.#save();
    }
    if (failure) this.#page.failed(failure);
    this.#page.progress(this.isBusy ? "Growing…" : outcome);
    if (growth.tree === this.tree) this.#page.settled(growth);
    return isWhole;
  }

  async #receive(growth) {
    const { tree, request } = growth;
    const began = performance.now();
    let outcome = "";
    for await (const event of request ? this.#client.grow(request, growth.controller.signal) : []) {
      if (!tree.opening) {
        for (const other of this.#running) if (other.tree !== tree) other.controller.abort();
        tree.opening = event.opening;
        this.tree = tree;
        this.#page.planted(tree);
        if (!growth.isReplay) this.#save();
      }
      if (event.steps) growth.add(event.steps);
      else {
        growth.finish(event.completions);
        outcome = summary(event, growth.tokens, (performance.now() - began) / 1000);
        if (needsHealing(tree)) outcome += HEALING_HINT;
      }
      if (growth.isSpent) return "Stopped";
      this.#page.changed();
    }
    return outcome;
  }

  /** Each tree has one entry in the history, so Back leads to the tree before it. */
  #save() {
    const { tree } = this;
    const write = async () => {
      const fragment = await toFragment(tree.recipe).catch((error) => {
        this.#page.failed(error);
        return tree.address ?? "";
      });
      const isOwn = [tree.address, fragment].includes(location.hash);
      const address = location.pathname + location.search + fragment;
      history[isOwn ? "replaceState" : "pushState"](null, "", address);
      tree.address = fragment;
      this.#page.saved();
    };
    this.saved = this.saved.then(write).catch(this.#page.failed);
  }
}

/** The seed is drawn here, so that it is known before the first token. */
function planOf(nodes, options) {
  const seed = options.seed === "" ? String(Math.floor(Math.random() * SEEDS)) : options.seed;
  return {
    path: nodes.map((node) => node.token.id),
    options: seed ? { ...options, seed } : options,
  };
}

/** A word's token starts with its space, so a prompt that ends in one rules out most words. */
function needsHealing({ prompt, opening, setting }) {
  return opening.continues && !setting.token_healing && /\S $/.test(prompt.slice(-3));
}

function summary({ prompt_tokens, cached_tokens }, tokens, seconds) {
  const cached = cached_tokens ? `, ${cached_tokens.toLocaleString("en")} cached` : "";
  const prompt = `prompt: ${count(prompt_tokens, "token")}${cached}`;
  return `${count(tokens, "token")} in ${seconds.toFixed(1)} s · ${prompt}`;
}
