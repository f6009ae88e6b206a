// What the page says: an error, and the sign that something was copied.

import { $ } from "./dom.js";
import { explain } from "./failures.js";

const TOAST_SHOWN = 2000; // milliseconds
let toastTimer = 0;

export const canCopy = Boolean(navigator.clipboard); // browsers keep it for HTTPS and loopback

export function showError(error) {
  $("#error").hidden = !error;
  if (error) $("#error").textContent = explain(error);
}

export async function copy(text, what) {
  $("#toast").textContent = await navigator.clipboard.writeText(text).then(
    () => `Copied the ${what}`,
    () => `The browser would not copy the ${what}`,
  );
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), TOAST_SHOWN);
}
