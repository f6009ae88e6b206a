// Text enters the page only here, and only as text.

import { sign } from "./text.js";

// Control characters, and the spaces that the eye would miss: several together, or one at an end.
const UNSEEN = /([\0-\x1f\x7f]| (?=\s|$)|(?<=\s) )/;
const KINDS = { " ": "over space", "\t": "over", "\n": "break" };

export const $ = (selector) => document.querySelector(selector);

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function svgElement(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) made.append(child);
  return made;
}

/** Text with a sign on what can't be seen. The style sheet draws those, so they are not copied. */
export function marked(text) {
  const parts = text.split(UNSEEN).map((part, index) => {
    if (index % 2 === 0) return part;
    const span = element("span", `unseen ${KINDS[part] ?? "control"}`, part);
    span.dataset.sign = sign(part);
    return span;
  });
  return parts.filter(Boolean);
}

/** Make these the children, and leave in place those that are: a moved element loses its click. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}
