// A tree as data. docs/server.md describes the fields.

import { requestOptions } from "./form.js";
import { characters } from "./text.js";

const VERSION = 1;

export function asJson(tree) {
  tree.review();
  // A flat list: nested, a long text would be deeper than most parsers go.
  const nodes = tree.nodes.slice(1);
  const places = new Map(nodes.map((node, index) => [node, index]));
  const ends = Map.groupBy(
    tree.growths.flatMap((growth) => growth.ends).filter((end) => end.parent),
    (end) => end,
  );
  const data = {
    version: VERSION,
    model: tree.model,
    ...tree.setting,
    overlap: tree.opening.overlap,
    requests: tree.plans.map((plan) => ({
      path: plan.path,
      options: requestOptions(plan),
      stopped: Boolean(plan.stopped),
    })),
    ends: [...ends]
      .sort(([a], [b]) => a.rank - b.rank)
      .map(([end, copies]) => ({
        node: places.get(end),
        text: tree.textTo(end),
        tokens: end.path.map((node) => node.token.id),
        logprob: end.logprob,
        count: copies.length,
        ...(end.rank ? { rank: end.rank, score: tree.score(end) } : {}),
      })),
    nodes: nodes.map((node) => ({
      parent: places.get(node.parent) ?? null,
      ...described(node.token),
      dropped: node.dropped,
      alternatives: node.token.top.map(described),
    })),
  };
  return `${JSON.stringify(data)}\n`;
}

function described({ id, bytes, logprob }) {
  return { id, text: characters(bytes).text, bytes, logprob };
}
