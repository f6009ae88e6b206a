// What lasts as long as the tab. A browser may refuse to store it, and the page works all the same.

const keyOf = (name) => `umbel v1 ${location.pathname} ${name}`;

export function remember(name, value) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {}
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)));
  } catch {
    return null;
  }
}
