"""Best of n: sample replies, then rank them by how well each predicts the request it answers.

A bland reply is likely after any request, so this beats ranking by the reply's own probability
(Li et al., 2016).

Usage: python examples/best_of_n.py [MODEL]
"""

import sys

import umbel

REQUEST = "Write one sentence about why bees visit wild carrot flowers."


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with umbel.load(source) as lm:
        chat = [{"role": "user", "content": REQUEST}]
        sampled = lm.generate(chat, n=8, top_p=0.95, max_tokens=48, stop="\n", seed=0)
        replies = [completion.text for completion in sampled.completions]
        backwards = [f"Reply: {reply}\nThe request was:" for reply in replies]
        scores = [result.completions[0].score for result in lm.score(backwards, [f" {REQUEST}"])]
    ranked = sorted(zip(scores, replies, strict=True), reverse=True)
    for score, reply in ranked:
        print(f"{score:7.2f}  {reply}")
    print(f"Best: {ranked[0][1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
