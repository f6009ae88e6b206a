// Wires the form, the server and the tree together.

import { Alternatives } from "./alternatives.js";
import { Client, Refusal } from "./client.js";
import { Growth, Node } from "./tree.js";
import { TreeView } from "./view.js";

const $ = (selector) => document.querySelector(selector);
const form = $("#composer");
const fields = form.elements;
const client = new Client();
const alternatives = new Alternatives($("#alternatives"));
const view = new TreeView($("#tree"), (node, anchor) => {
  const text = (planted.chat ? "" : planted.prompt) + node.path.map((each) => each.text).join("");
  alternatives.open(node, anchor, text, (token) => branch(node.parent, token));
});
const running = new Set(); // an AbortController for each request
let planted = null; // the tree's own prompt; the form's may have been edited since

/** The form's numbers and stop string, under the server's names. */
function options() {
  const numbers = [...form.querySelectorAll("[type=number]:enabled")].filter(
    (input) => input.value,
  );
  const given = Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber]));
  if (fields.method.value === "beams") given.width = given.n;
  given.stop = form.querySelector("[name=stop]").value.replaceAll("\\n", "\n") || null;
  return given;
}

function plant() {
  stop();
  const root = new Node();
  planted = { prompt: fields.prompt.value, chat: form.querySelector("[name=chat]").checked };
  $("#welcome").hidden = $("#dropped").hidden = true;
  view.plant(root, planted.prompt);
  grow(root, options());
}

function branch(parent, token) {
  if (!form.reportValidity()) return;
  const node = parent.grow(token);
  node.picked = true;
  for (const each of node.path) each.dropped = false;
  view.draw();
  view.focus(node);
  if (!token.end) grow(node, { ...options(), n: 1 });
}

async function grow(start, options) {
  const request = { ...planted, ...options, path: start.path.map((node) => node.token.id) };
  const [growth, controller] = [new Growth(start, "width" in options), new AbortController()];
  const began = performance.now();
  running.add(controller);
  if ("width" in options) $("#dropped").hidden = false;
  showProgress("Growing…");
  showError(null);
  let outcome = "";
  try {
    for await (const event of client.grow(request, controller.signal)) {
      if (event.steps) growth.add(event.steps);
      else {
        growth.finish(event.completions);
        outcome = summary(event, growth.tokens, (performance.now() - began) / 1000, options);
      }
      view.redraw({ afresh: !event.steps });
    }
  } catch (error) {
    if (controller.signal.aborted) outcome = "Stopped";
    else showError(error);
  }
  running.delete(controller);
  view.draw();
  showProgress(running.size ? "Growing…" : outcome);
}

function stop() {
  for (const controller of running) controller.abort();
}

function summary({ prompt_tokens, cached_tokens, seed }, tokens, seconds, options) {
  const count = (n) => `${n.toLocaleString("en")} token${n === 1 ? "" : "s"}`;
  const cached = cached_tokens ? `, ${cached_tokens.toLocaleString("en")} cached` : "";
  const parts = [
    `${count(tokens)} in ${seconds.toFixed(1)} s`,
    `prompt: ${count(prompt_tokens)}${cached}`,
  ];
  return [...parts, ...("width" in options ? [] : [`seed ${seed}`])].join(" · ");
}

function showProgress(text) {
  $("#status").textContent = text;
  if (!running.size && document.activeElement === $("#stop")) fields.prompt.focus();
  $("#stop").hidden = !running.size;
  $("#tree").setAttribute("aria-busy", running.size > 0);
}

function showError(error) {
  const needsKey = error?.status === 401;
  if (needsKey) {
    $("#unlock").hidden = false;
    $("#unlock input").select();
  }
  $("#error").hidden = !error || (needsKey && !client.key);
  if (needsKey) $("#error").textContent = "That is not this server's key.";
  else if (error instanceof Refusal) $("#error").textContent = error.message;
  else if (error)
    $("#error").textContent = `The server did not answer. Is it running? (${error.message})`;
}

function showMethod() {
  for (const label of form.querySelectorAll("[data-for]")) {
    label.hidden = label.control.disabled = label.dataset.for !== fields.method.value;
  }
}

function showRare(shown) {
  $("#rare").hidden = !shown;
  $("#more").setAttribute("aria-expanded", shown);
  $("#more").textContent = shown ? "Less" : "More";
}

function fitPrompt() {
  fields.prompt.style.height = "auto";
  fields.prompt.style.height = `${fields.prompt.scrollHeight + 1}px`;
}

async function connect() {
  try {
    const model = await client.model();
    $("#model").textContent = model.id;
    $("#chat").hidden = !model.chat;
    $("#unlock").hidden = true;
    showError(null);
    fields.prompt.focus();
  } catch (error) {
    showError(error);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  plant();
});
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
});
form.addEventListener("change", showMethod);
$("#rare").addEventListener("invalid", () => showRare(true), { capture: true });
$("#more").addEventListener("click", () => showRare($("#rare").hidden));
$("#stop").addEventListener("click", stop);
fields.prompt.addEventListener("input", fitPrompt);
addEventListener("resize", fitPrompt);
addEventListener(
  "keydown",
  (event) => event.key === "Escape" && !$("#alternatives").open && stop(),
);
$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  client.key = $("#unlock input").value;
  connect();
});
$("#dropped input").addEventListener("change", (event) => {
  view.showDropped = event.target.checked;
  view.redraw({ afresh: true });
  view.draw();
  $(".root > .run").scrollIntoView({ block: "center" });
});
for (const example of $("#examples").children) {
  example.addEventListener("click", () => {
    fields.prompt.value = example.textContent;
    fitPrompt();
    fields.prompt.focus();
    form.requestSubmit();
  });
}
showMethod();
fitPrompt();
connect();
