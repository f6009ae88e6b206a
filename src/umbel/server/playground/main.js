// Wires the form, the address, the server and the tree together.

import { fromFragment } from "./address.js";
import { Alternatives } from "./alternatives.js";
import { Client } from "./client.js";
import { $ } from "./dom.js";
import { asJson } from "./export-json.js";
import { asSvg } from "./export-svg.js";
import { Refusal } from "./failures.js";
import { Form } from "./form.js";
import { Grower } from "./grower.js";
import { canCopy, copy, showError } from "./notices.js";
import { recall, remember } from "./tab.js";
import { TreeView } from "./view.js";

const composer = $("#composer");
const form = new Form(composer);
const client = Object.assign(new Client(), { key: recall("key") ?? "" });
const alternatives = new Alternatives($("#alternatives"));
const view = new TreeView($("#tree"), offerAlternatives);
const grower = new Grower(client, {
  planted: showTree,
  changed: () => view.redraw(),
  settled: (growth) => {
    view.draw({ afresh: true });
    if (!growth.start.parent) view.showWinner();
  },
  saved: rememberForm,
  progress: showProgress,
  failed: showFailure,
});
let served = null; // the `base` model and its `adapters`, once the server has named them

function plant() {
  const { adapter, setting, options } = form.read();
  showError(null);
  grower.plant(adapter || (served?.base.id ?? ""), setting, options);
}

function offerAlternatives(node, anchor) {
  const { tree } = grower;
  const isScoring = form.values.method === "score";
  alternatives.open(node, anchor, {
    title: isScoring ? "Also score a text that ends in" : "Grow a branch from",
    text: (tree.opening.continues ? tree.prompt : "") + tree.textTo(node),
    pick: (token) => {
      if (!composer.reportValidity()) return;
      showError(null);
      const start = grower.branch(node.parent, token, form.read().options);
      view.draw();
      view.focus(start);
    },
  });
}

/** Make the form and the tree those of the address. */
async function followAddress() {
  const { hash } = location;
  grower.abandon();
  showError(null);
  recallForm();
  if (!hash) {
    showTree((grower.tree = null));
    return showProgress("");
  }
  const recipe = await fromFragment(hash, form).catch(showError);
  if (!recipe || hash !== location.hash) return;
  const adapter = served.adapters.find(({ id }) => id === recipe.model)?.id ?? "";
  if (!recallForm()) {
    form.values = { ...recipe.setting, ...recipe.plans[0].options, adapter };
    form.refresh();
  }
  const model = adapter || served.base.id;
  if (recipe.model && recipe.model !== model) {
    const missing = `This tree grew from ${recipe.model.slice(0, 200)}, which this server lacks.`;
    showError(new Refusal(`${missing} Here it grows from ${model}, so it may differ.`));
  }
  grower.regrow({ ...recipe, model }, hash);
}

/** What was typed since the tree grew is no part of its address, but outlasts a reload too. */
function rememberForm() {
  remember("form", { address: location.hash, values: form.values });
}

function recallForm() {
  const { address, values } = recall("form") ?? {};
  if (address === location.hash) form.values = values;
  form.refresh();
  return address === location.hash;
}

function showTree(tree) {
  alternatives.close();
  $("#welcome").hidden = Boolean(tree);
  $("#keep").hidden = !tree;
  showModel(tree);
  view.plant(tree);
  showFooter();
}

/** A tree keeps its adapter whatever the form is set to, so the header names that. */
function showModel(tree) {
  const names = new Set([served?.base.id, tree?.model].filter(Boolean));
  $("#model").textContent = $("#model").title = [...names].join(" + ");
}

function showProgress(text) {
  $("#status").textContent = text;
  if (!grower.isBusy && document.activeElement === $("#stop"))
    form.field("prompt").focus({ preventScroll: true });
  $("#stop").hidden = !grower.isBusy;
  $("#tree").setAttribute("aria-busy", grower.isBusy);
  showFooter();
}

function showFooter() {
  $("#seed").hidden = !grower.seed;
  $("#seed").textContent = `seed ${grower.seed}`;
  $("#dropped").hidden = !grower.tree?.growths.some((growth) => growth.isSearch);
}

function showFailure(error) {
  const needsKey = error.status === 401;
  if (needsKey) {
    $("#unlock").hidden = false;
    $("#unlock input").focus();
    $("#unlock input").select();
  }
  showError(needsKey && !client.key ? null : error);
}

async function connect() {
  try {
    served = await client.models();
  } catch (error) {
    return showFailure(error);
  }
  remember("key", client.key);
  showModel(grower.tree);
  if (!$("#unlock").hidden) form.field("prompt").focus();
  $("#unlock").hidden = true;
  form.offer(served.base, served.adapters);
  if (!grower.tree && !grower.isBusy) return followAddress();
  showError(null);
  recallForm();
}

function fill(name, value) {
  form.field(name).value = value;
  composer.dispatchEvent(new Event("input"));
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const onClick = (selector, action) => $(selector).addEventListener("click", action);

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  plant();
});
composer.addEventListener("input", () => {
  form.refresh();
  rememberForm();
});
$("#rare").addEventListener("invalid", () => form.showRare(true), { capture: true });
$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  client.key = $("#unlock input").value;
  connect();
});
$("#dropped input").addEventListener("change", (event) => {
  view.showDropped = event.target.checked;
  view.draw({ afresh: true });
  view.showWinner();
});
onClick("#more", () => form.showRare($("#rare").hidden));
onClick("#stop", () => grower.stop());
onClick("#seed", () => fill("seed", grower.seed));
onClick("#link", () => grower.saved.then(() => copy(location.href, "link")));
onClick("#json", () => download("umbel-tree.json", "application/json", asJson(grower.tree)));
onClick("#svg", () =>
  download("umbel-tree.svg", "image/svg+xml", asSvg(grower.tree, view.showDropped)),
);
onClick("#examples", ({ target }) => {
  if (!target.matches("button")) return;
  fill("prompt", target.textContent);
  form.field("prompt").focus();
  composer.requestSubmit();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !$("#alternatives").open) grower.stop();
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  alternatives.close();
  composer.requestSubmit();
});
addEventListener("hashchange", () => served && followAddress());
addEventListener("resize", () => form.refresh());
$("#link").hidden = !canCopy;
recallForm();
connect();
