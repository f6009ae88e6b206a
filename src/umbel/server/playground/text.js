// Tokens' bytes as text, and the signs that stand for what can't be seen.

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
const decode = (bytes) => decoder.decode(new Uint8Array(bytes));
const hex = (number, digits) => number.toString(16).padStart(digits, "0");
const SIGNS = { "\n": "↵", "\r": "\\r", "\t": "⇥", " ": "␣", "\x7f": "␡" };

/** The whole characters in these bytes, and the bytes that start one more without finishing it. */
export function characters(bytes) {
  const whole = bytes.length - unfinishedLength(bytes);
  return { text: decode(bytes.slice(0, whole)), unfinished: bytes.slice(whole) };
}

function unfinishedLength(bytes) {
  for (let back = 1; back <= Math.min(3, bytes.length); back++) {
    const leadingOnes = Math.clz32(~(bytes.at(-back) << 24));
    if (leadingOnes !== 1) return leadingOnes > back ? back : 0;
  }
  return 0;
}

export const escaped = (bytes) => bytes.map((byte) => `\\x${hex(byte, 2)}`).join("");

/** For white space, or another character that has no shape. */
export function sign(character) {
  const code = character.codePointAt(0);
  return (
    SIGNS[character] ?? (code < 32 ? String.fromCharCode(0x2400 + code) : `\\u${hex(code, 4)}`)
  );
}

/** A token as [text, isSign] parts that no other text has. It may finish the bytes `before` it. */
export function spelling({ bytes, special }, before = []) {
  const { text, unfinished } = characters(special ? bytes : [...before, ...bytes]);
  if (text.includes("\ufffd")) return [[escaped(bytes), true]];
  const parts = [...text.matchAll(/([\p{C}\p{Z}\p{DI}])\1*|[^\p{C}\p{Z}\p{DI}]+/gu)].map(
    ([run, unseen]) => {
      if (!unseen) return [run, false];
      const times = run.length / unseen.length;
      return [times > 3 ? `${sign(unseen)}×${times}` : sign(unseen).repeat(times), true];
    },
  );
  return unfinished.length ? [...parts, [escaped(unfinished), true]] : parts;
}

export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(value < 9.95 ? 1 : 0)}%`;
}

export const count = (n, thing, things = `${thing}s`) =>
  `${n.toLocaleString("en")} ${n === 1 ? thing : things}`;
