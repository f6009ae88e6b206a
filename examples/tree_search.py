"""Best-first search on prefill, fork and advance: a likely way for a text to reach a given word.

Usage: python examples/tree_search.py [MODEL]
"""

import heapq
import sys
from itertools import count

import numpy as np

import umbel

PROMPT, GOAL = "That night the gardener went outside and", " moon"
PARENTS, CHILDREN, ROUNDS = 4, 4, 10  # each round extends PARENTS * CHILDREN branches in one batch


def logprobs(branch: umbel.Branch) -> np.ndarray:
    logits = branch.logits
    return logits - np.logaddexp.reduce(logits)


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with umbel.load(source) as lm, lm.prefill(PROMPT) as root:
        goal = lm.tokenizer.encode(GOAL)[-1]
        order = count()  # breaks ties, since branches don't compare
        frontier = [(0.0, next(order), 0.0, root)]
        best = -np.inf, root.tokens
        for _ in range(ROUNDS):
            branches, tokens, totals = [], [], []
            for _ in range(min(PARENTS, len(frontier))):
                _, _, total, parent = heapq.heappop(frontier)
                branches += parent.fork(CHILDREN)
                tokens += [[token] for token in parent.logits.argsort()[-CHILDREN:]]
                totals += [total] * CHILDREN
                parent.release()
            added = lm.advance(branches, tokens)
            for branch, total, (logprob,) in zip(branches, totals, added, strict=True):
                # What the text would score if the goal came next also steers the search.
                reached = total + logprob + logprobs(branch)[goal]
                best = max(best, (reached, [*branch.tokens, goal]))
                heapq.heappush(frontier, (-reached, next(order), total + logprob, branch))
        print(f"Found: {lm.tokenizer.decode(best[1], skip_special=True)} ({best[0]:.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
