"""Self-consistency (Wang et al., 2022): sample several lines of reasoning, and let them vote.

Usage: python examples/self_consistency.py [MODEL]
"""

import sys
from collections import Counter

import umbel

QUESTION = "A bed has 3 rows of 4 carrots. How many carrots is that? Explain briefly."
SAMPLES = 8


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with umbel.load(source) as lm:
        chat = [{"role": "user", "content": QUESTION}]
        thoughts = lm.generate(chat, n=SAMPLES, temperature=0.7, max_tokens=200, seed=0)
        # Each line of reasoning is still in the cache, so asking for its verdict is cheap.
        cue = lm.encode("\nSo the answer is")
        prompts = [thoughts.prompt_tokens + c.tokens + cue for c in thoughts.completions]
        verdicts = lm.generate(prompts, regex=r" [0-9]{1,4}\.")
    votes = Counter(verdict.text.strip(" .") for verdict in verdicts)
    for thought, verdict in zip(thoughts.completions, verdicts, strict=True):
        print(f"{verdict.text:>6}  {thought.text[:70]!r}")
    answer, count = votes.most_common(1)[0]
    print(f"Answer: {answer}, with {count} of {SAMPLES} votes")


if __name__ == "__main__":
    main(*sys.argv[1:])
