// What went wrong, in the page's own words. The server's messages are written for its API.

/** A failure that has been foreseen. One from the server has a `status`, and its `code` and `param`. */
export class Refusal extends Error {
  constructor(message, details = {}) {
    super(message);
    Object.assign(this, details);
  }
}

const LABELS = {
  prompt: "The prompt",
  messages: "The prompt",
  continuations: "The list of continuations",
  n: "Branches",
  width: "Branches",
  max_tokens: "Tokens",
  temperature: "Temperature",
  top_p: "Top-p",
  top_k: "Top-k",
  min_p: "Min-p",
  seed: "Seed",
  groups: "Groups",
  diversity: "Diversity",
  length_penalty: "Length penalty",
  repetition_penalty: "Repetition penalty",
  stop: "“Stop at”",
  top_logprobs: "Alternatives",
  regex: "The regex",
  json_schema: "The schema",
  choices: "The list of choices",
};

const BY_STATUS = {
  401: "That is not this server's key.",
  413: "The prompt is more than this server takes at once. Shorten it.",
  429: "The server is busy. Try again shortly.",
};

// By how the server's message starts.
const REWORDED = [
  [/^The model has no chat template/, "This model cannot chat. Untick “As a chat turn”."],
  [/^(The chat template failed: .*)\. Change the messages.*/s, "$1."],
  [/^The prompt is empty/, "This model needs a prompt to start from."],
  [/^A continuation merges/, "This model needs a longer prompt to score these."],
  [/^token_healing/, "This model cannot heal a prompt. Untick “Heal the last token”."],
  [
    /^path has a token/,
    "The format does not allow that token there. Set Format to Any text to grow it.",
  ],
  [/^Every token is banned/, "No token fits the format. Loosen it."],
  [/^logprobs has/, "The tree is too large. Lower Branches, Tokens or Alternatives."],
];

export function explain(error) {
  if (!(error instanceof Refusal)) return `The page has failed: ${error.message}`;
  const { message, status, code, param } = error;
  if (status in BY_STATUS) return BY_STATUS[status];
  if (code === "context_length_exceeded") return tooLong(message);
  if (code === "out_of_memory") return "The server ran out of memory. Try again, or grow less.";
  for (const [start, words] of REWORDED)
    if (start.test(message)) return message.match(start)[0].replace(start, words);
  if (!Object.hasOwn(LABELS, param ?? "") || !message.startsWith(param)) return message;
  // Such as "top_k=-2: should be…", or "regex cannot be used: …".
  return LABELS[param] + message.slice(param.length).replace(/^=.*?:(?= should)/s, "");
}

function tooLong(message) {
  const [, most] = message.match(/holds (\d+)/) ?? [];
  const [, length] = message.match(/(?:has|need|have|of) (\d+) tokens/) ?? [];
  const number = (digits) => Number(digits).toLocaleString("en");
  const holder = message.includes("KV cache") ? "the server's memory holds" : "this model reads";
  const has = length ? `has ${number(length)} tokens` : "is too long";
  return `The text ${has}${most ? `, and ${holder} at most ${number(most)} tokens` : ""}. Shorten it.`;
}
