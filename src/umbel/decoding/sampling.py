"""Greedy decoding and sampling: read the prompt once, then fork a branch for each sample."""

from collections.abc import Sequence
from contextlib import suppress

from umbel.decoding.choice import Choice
from umbel.decoding.continuation import Continuation
from umbel.decoding.draws import dead_end
from umbel.decoding.prompt_reading import read_prompt
from umbel.decoding.randomness import noise_key
from umbel.decoding.speculation import Guesser
from umbel.decoding.task import Task
from umbel.errors import OptionError
from umbel.protocols import Branch, Reading, Steps, Tree
from umbel.results import Generation


def sample(task: Task, tree: Tree) -> Steps[Generation]:
    samples = [_Sample(task, tree, index) for index in range(task.options.n)]
    queries = [choice.query for each in samples for choice in each.choices]
    shared = bool(queries) and queries[0].keep_row  # then one copy of the row serves every sample
    prompt = yield from read_prompt(task, tree, queries[:1] if shared else queries)
    growing = {tree.fork(prompt.root): each for each in samples if queries}
    tree.release(prompt.root)
    for index, (branch, each) in enumerate(list(growing.items())):
        if not each.grow(branch, [prompt.readings[0 if shared else index]]):
            del growing[branch]
    for index, each in enumerate([] if queries else samples):
        each.text.report(index, branch=index)
    while growing:
        for branch, readings, _ in (yield):
            if not growing[branch].grow(branch, readings):
                del growing[branch]
    return prompt.generation([each.text.completion() for each in samples])


class _Sample:
    def __init__(self, task: Task, tree: Tree, index: int) -> None:
        self._task, self._tree, self._index = task, tree, index
        self._guesser = Guesser(task)
        self._guesses: list[int] = []  # at the end of its branch
        self.text = Continuation(task)
        # For the next token, and then for the one after each guess.
        self.choices = [self._choice_after(self.text)] if task.max_tokens else []

    def grow(self, branch: Branch, readings: Sequence[Reading]) -> bool:
        """Take the tokens that were drawn, and ask for more. False once the sample has ended."""
        right = self._take(readings)
        if self.text.finish_reason:
            self._tree.release(branch)
            return False
        self._guesser.learn(len(self._guesses), right)
        if wrong := len(self._guesses) - right:
            branch.truncate(len(branch.tokens) - wrong)
        self._task.window.follow(branch, self._task.prompt.tokens, self.text.tokens)
        self._look_ahead(branch)
        branch.extend(self._guesses)
        self._tree.ask(branch, [choice.query for choice in self.choices])
        return True

    def _take(self, readings: Sequence[Reading]) -> int:
        """Accept draws up to the first that was not guessed. Returns how many were."""
        right = 0
        for choice, reading, guess in zip(
            self.choices, readings, [*self._guesses, -1], strict=True
        ):
            if not (drawn := choice.candidates(reading)):
                raise dead_end(self._task)
            token, _, logprob = drawn[0]
            self.text.accept(token, logprob, reading.top)
            self.text.report(self._index, branch=self._index)
            if token != guess or self.text.finish_reason:
                break
            right += 1
        return right

    def _look_ahead(self, branch: Branch) -> None:
        task, text = self._task, self.text
        self._guesses, self.choices = [], [self._choice_after(text)]
        if not (guesses := self._guesser.guess(text.tokens, self._tree.spare_rows(branch))):
            return
        room = min(task.window.length, self._tree.capacity(branch)) - len(branch.tokens)
        most = max(min(room, task.max_tokens - len(text.tokens) - 1), 0)
        # A grammar may give up on a text that would never have been drawn.
        with suppress(OptionError):
            for guess in guesses[:most]:
                if text.constraint and (
                    guess in task.end_tokens or not self.choices[-1].allows(guess)
                ):
                    break
                text = text.supposing(guess)
                self.choices.append(self._choice_after(text))
                self._guesses.append(guess)

    def _choice_after(self, text: Continuation) -> Choice:
        return Choice(text, key=noise_key(self._task.seed, self._index, len(text.tokens)))
