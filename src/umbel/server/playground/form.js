// The form: which fields apply, what they hold, and what that asks of the server.

const SETTING = ["prompt", "chat", "system", "token_healing"]; // these hold for a whole tree
const lines = (text) => text.split("\n").filter(Boolean);
// How the server takes each option that is no number. Those that only steer the form have null.
const READERS = {
  method: null,
  search: null,
  format: null,
  stop: (text) => text.replaceAll("\\n", "\n"),
  regex: String,
  json_schema: JSON.parse,
  choices: lines,
  continuations: lines,
};

/** A plan's options under the server's names. A branch is one sample, or one search's best. */
export function requestOptions({ options, path }) {
  const request = {};
  for (const [name, value] of Object.entries(options)) {
    const read = name in READERS ? READERS[name] : Number;
    if (read && value !== "") request[name] = read(value);
  }
  if (options.method === "beams") request.width = request.n;
  if (options.search === "diverse") request.groups ??= request.width;
  if (path.length && request.n) request.n = 1;
  return request;
}

export class Form {
  #form;
  #controls;
  #canChat = new Set(); // of the adapters, with "" for none

  constructor(form) {
    this.#form = form;
    this.#controls = [...form.querySelectorAll("[name]")];
    this.#applyRules();
  }

  field(name) {
    return this.#form.elements.namedItem(name);
  }

  /** Of every field, by name: its text, or for a box whether it is ticked. */
  get values() {
    return valuesOf(this.#controls);
  }

  /** Fields that have no value here go back to their defaults. */
  set values(values) {
    this.#form.reset();
    for (const control of this.#controls) {
      const value = values[control.name];
      if (value === undefined) continue;
      if (control.type === "radio") control.checked ||= control.value === value;
      else if (control.type === "checkbox") control.checked = value === true;
      else control.value = value;
    }
    this.#applyRules();
  }

  /** The values that apply to the method that is chosen. */
  read() {
    const { adapter, ...options } = valuesOf(this.#controls.filter((each) => !each.disabled));
    const setting = {};
    for (const name of SETTING) {
      if (name === "prompt" || options[name]) setting[name] = options[name];
      delete options[name];
    }
    return { adapter, setting, options };
  }

  /** What `read` would give for these values, or null if the form could not hold them. */
  tried(values) {
    const copy = new Form(this.#form.cloneNode(true));
    copy.values = values;
    const held = copy.values;
    const fits = Object.keys(values).every((name) => held[name] === values[name]);
    const isChosen = copy.#controls.every((control) => control.selectedIndex !== -1);
    return fits && isChosen && copy.#form.checkValidity() ? copy.read() : null;
  }

  /** The `/v1/models` cards of the base model and its adapters. */
  offer(base, adapters) {
    const select = this.field("adapter");
    select.replaceChildren(select.options[0], ...adapters.map(({ id }) => new Option(id, id)));
    this.#form.querySelector("#adapter").hidden = !adapters.length;
    const cards = [{ ...base, id: "" }, ...adapters];
    this.#canChat = new Set(cards.filter((card) => card.chat).map((card) => card.id));
  }

  /** After any change to it. */
  refresh() {
    this.#applyRules();
    const chat = this.#form.querySelector("#chat");
    chat.hidden = !this.#canChat.has(this.field("adapter").value) && !chat.control.checked;
    const rare = [...this.#form.querySelectorAll("#rare [name]:enabled")];
    this.#form.querySelector("#more").classList.toggle("in-use", rare.some(isChanged));
    this.field("groups").placeholder = this.field("n").value;
    const seed = this.field("seed");
    seed.style.setProperty("--digits", seed.value.length);
    for (const area of this.#form.querySelectorAll("textarea")) {
      area.style.height = "auto";
      area.style.height = `${area.scrollHeight + 2}px`;
    }
  }

  showRare(shown) {
    const more = this.#form.querySelector("#more");
    this.#form.querySelector("#rare").hidden = !shown;
    more.setAttribute("aria-expanded", shown);
    more.textContent = shown ? "Less" : "More";
    this.refresh();
  }

  /** A field applies in any of the cases that its `data-when` lists. */
  #applyRules() {
    const { method, search, format, chat, n, groups, temperature, json_schema } = this.values;
    const cases = [method, method === "beams" && search, chat && "chat"];
    if (method !== "score") cases.push(format, !chat && "continuing");
    for (const part of this.#form.querySelectorAll("[data-when]")) {
      const applies = part.dataset.when.split(" ").some((each) => cases.includes(each));
      part.hidden = (part.control ?? part).disabled = !applies;
    }
    const problems = {
      n: cases.includes("diverse") && n < 2 && "Diverse beams need at least 2 branches.",
      groups: groups && n % groups && "The groups must divide the branches evenly.",
      temperature:
        cases.includes("stochastic") &&
        !(temperature > 0) &&
        "Stochastic beams need a temperature above 0.",
      json_schema: schemaProblem(json_schema),
      choices: !lines(this.field("choices").value).length && "Write one to a line.",
      continuations: !lines(this.field("continuations").value).length && "Write one to a line.",
    };
    for (const [name, problem] of Object.entries(problems))
      this.field(name).setCustomValidity(problem || "");
  }
}

function valuesOf(controls) {
  const value = (control) =>
    control.type === "checkbox" ? control.checked : control.value.toWellFormed();
  const chosen = controls.filter((control) => control.type !== "radio" || control.checked);
  return Object.fromEntries(chosen.map((control) => [control.name, value(control)]));
}

function isChanged(control) {
  if (control.options) return control.selectedIndex > 0;
  return control.type === "checkbox" ? control.checked : control.value !== control.defaultValue;
}

function schemaProblem(text) {
  try {
    return !/^\s*\{/.test(text) || !JSON.parse(text) ? "A schema is a JSON object: {…}." : "";
  } catch (error) {
    return `This is not JSON. ${error.message}`;
  }
}
