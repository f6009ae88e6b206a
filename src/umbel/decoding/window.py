"""The sliding context: which part of a sequence the model sees."""

from collections.abc import Sequence
from typing import NamedTuple

from umbel.protocols import Branch


class Window(NamedTuple):
    length: int
    stride: int = 1

    def start(self, tokens: int) -> int:
        """The first token that is seen when predicting what follows so many."""
        return max(-((self.length - tokens) // self.stride) * self.stride, 0)

    def follow(self, branch: Branch, prompt: Sequence[int], generated: Sequence[int]) -> None:
        """Bring a branch that is one token behind up to date."""
        total = len(prompt) + len(generated)
        if self.start(total) == self.start(total - 1):
            branch.extend(generated[-1:])
        else:
            branch.restart([*prompt, *generated][self.start(total) :])
