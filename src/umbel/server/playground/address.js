// A tree's recipe in the address. It is in the fragment, which a browser sends to no server.
// The fragment is "#v1." and then JSON, deflated and in base64url. Deflate's checksum shows damage.

import { Refusal } from "./failures.js";

const VERSION = 1;
const MOST_BYTES = 500_000; // of JSON. Some browsers take no address above a megabyte.
const MOST_PLANS = 1000;
const LIMITS = `${MOST_BYTES / 1000} kB or ${MOST_PLANS.toLocaleString("en")} branches`;

const damaged = () =>
  new Refusal("The tree in this address is damaged or cut short. Check that the link is whole.");
const oversized = () =>
  new Refusal(`The tree in this address is too large. An address holds no more than ${LIMITS}.`);

export async function toFragment(recipe) {
  const json = new Blob([JSON.stringify(recipe)]);
  if (json.size > MOST_BYTES || recipe.plans.length > MOST_PLANS) {
    const advice = "so a reload will not bring it all back. Save it as JSON.";
    throw new Refusal(`This tree is past what an address holds (${LIMITS}), ${advice}`);
  }
  const deflated = new Response(json.stream().pipeThrough(new CompressionStream("deflate")));
  const bytes = new Uint8Array(await deflated.arrayBuffer());
  const base64 = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  return `#v${VERSION}.${base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`;
}

/** A link can come from anyone, so it may ask only for what the `form` could have. */
export async function fromFragment(fragment, form) {
  if (fragment.length > 1.4 * MOST_BYTES) throw oversized();
  const [, version, data] = fragment.match(/^#v(\d{1,6})\.(.*)$/) ?? [];
  if (version && Number(version) !== VERSION) {
    const versions = `Its format is version ${version}, and this page reads version ${VERSION}.`;
    throw new Refusal(`The tree in this address is from another release of Umbel. ${versions}`);
  }
  try {
    return checked(JSON.parse(await inflated(data)), form);
  } catch (error) {
    throw error instanceof Refusal ? error : damaged();
  }
}

async function inflated(data) {
  const binary = atob(data.replaceAll("-", "+").replaceAll("_", "/"));
  const bytes = Uint8Array.from(binary, (character) => character.charCodeAt(0));
  let size = 0;
  // In slices, and counted as it comes: a short fragment can inflate a thousandfold.
  const slices = new ReadableStream({
    start(slices) {
      for (let at = 0; at < bytes.length; at += 1024) slices.enqueue(bytes.subarray(at, at + 1024));
      slices.close();
    },
  });
  const reader = slices.pipeThrough(new DecompressionStream("deflate")).getReader();
  const chunks = [];
  for (let next = await reader.read(); !next.done; next = await reader.read()) {
    if ((size += next.value.length) > MOST_BYTES) throw oversized();
    chunks.push(next.value);
  }
  return new Blob(chunks).text();
}

function checked({ model, setting, plans }, form) {
  if (plans.length > MOST_PLANS) throw oversized();
  const areCounts = (list) => list.every((each) => Number.isSafeInteger(each) && each >= 0);
  const checkedPlans = plans.map(({ path, options, stopped }, index) => {
    // The first grows from the prompt, and each of the others from a token.
    if (!areCounts(path) || !areCounts(stopped ?? []) || !path.length !== !index) throw damaged();
    return { path, options: form.tried(options).options, stopped };
  });
  if (typeof model !== "string") throw damaged();
  const first = form.tried({ ...checkedPlans[0].options, ...setting });
  return { model, setting: first.setting, plans: checkedPlans };
}
