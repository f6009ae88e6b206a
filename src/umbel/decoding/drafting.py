"""Guessing the next tokens with a smaller model.

It draws with the sample's own noise, so it is right whenever the two models nearly agree, at any
temperature. Costs here are in steps of the large model.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from umbel.decoding.speculation import Lookahead
from umbel.decoding.task import Task
from umbel.protocols import (
    Draft,
    Lease,
    LogitsRequest,
    SamplingParams,
    Steps,
    Tree,
    TreeBranch,
)

# Catching up with a text may never pay, so it waits until it would add so little to the time spent.
CATCHING_UP = 0.02
_ROWS_AT_ONCE = 256  # of that, since other requests wait meanwhile
_MEMORY = 0.9  # what is left of the record after each round
_RECOVERY = 0.005  # for each step of rest, so that it is tried again


class Drafter:
    """For one sample."""

    def __init__(self, task: Task, draft: Draft, params: SamplingParams, read: int) -> None:
        """The large model has computed `read` tokens of the prompt."""
        self._task, self._draft, self._given_params = task, draft, params
        self._rows_spent = read  # by the large model; a step counts as many as it has room for
        self._right, self._tried = 1.2, 2.0  # a record to start from
        self._lease: Lease | None = None  # on the draft's copy of the text, with no guess in it
        self._is_able = self._knows([*params.logit_bias, *task.prompt.source])

    def worth(self, spare_rows: int) -> int:
        """How many guesses are likely enough to repay a step of the draft and a row."""
        if not self._is_able:
            return 0
        if (setting := self._task.options.speculate) != "auto":
            return setting
        self._rows_spent += spare_rows + 1
        cost, rate = self._draft.step_cost + 1 / (spare_rows + 1), self._right / self._tried
        count = 0
        while count < spare_rows and rate ** (count + 1) > cost:
            count += 1
        if not count and rate < 1 / 2:
            self._right += _RECOVERY
        return count

    def learn(self, right: int, guessed: int) -> None:
        self._right = self._right * _MEMORY + right
        self._tried = self._tried * _MEMORY + min(right + 1, guessed)

    def guess(
        self, ahead: Lookahead, count: int, otherwise: Sequence[int], tree: Tree
    ) -> Steps[None]:
        """A method for the draft's engine. Until that has the text, `otherwise` is guessed."""
        root = self._root(tree, ahead.text.tokens)
        if root is None or not (yield from self._catch_up(root, ahead)):
            self._lease = None if root is None else tree.keep(root)
            ahead.take(otherwise, tree)
            return
        # Guesses go on a fork, since a recurrent model cannot take one back.
        branch, token = tree.fork(root), root.results[0].token
        self._lease, ahead.proposer = tree.keep(root), self
        count = min(count, min(self._draft.context_length, branch.capacity) - branch.length + 1)
        while 0 <= token < self._task.vocab_size and ahead.add(token):
            if len(ahead.guesses) == count or ahead.is_full or tree.is_overdue():
                break
            branch.extend([token])
            branch.ask([self._request(branch, ahead)])
            yield
            token = branch.results[0].token
        ahead.ask()

    def _root(self, tree: Tree, generated: Sequence[int]) -> TreeBranch | None:
        """With the whole text. None, from then on, if the draft cannot take that."""
        prompt, draft = self._task.prompt, self._draft
        if self._lease:
            root = tree.fork(self._lease.branch)
            root.extend(new := generated[root.length - len(prompt.tokens) :])
        else:
            root = tree.plant(new := [*prompt.tokens, *generated], source=prompt.source)
        length = max(root.length, len(prompt.source))
        self._is_able = (
            self._knows(new) and length <= draft.context_length and root.length <= root.capacity
        )
        return root if self._is_able else None

    def _catch_up(self, root: TreeBranch, ahead: Lookahead) -> Steps[bool]:
        """Whether the root has its first guess."""
        root.ask([self._request(root, ahead)])
        lag, is_auto = root.lag, self._task.options.speculate == "auto"
        if is_auto and lag * self._draft.step_cost > CATCHING_UP * self._rows_spent:
            return False
        if lag > _ROWS_AT_ONCE:
            root.ask([LogitsRequest(root.length - 1 - lag + _ROWS_AT_ONCE)])
        yield
        return lag <= _ROWS_AT_ONCE

    def _request(self, branch: TreeBranch, ahead: Lookahead) -> LogitsRequest:
        """What the large model will be asked, as far as the runner alone can do it."""
        asked = ahead.requests[-1]
        if (edits := asked.edits) and self._draft.vocab_size != self._task.vocab_size:
            edits = edits._replace(allowed=self._fitted(edits.allowed))
            edits = edits if self._knows(edits.banned) else None
        params, bias = self._params, asked.params.logit_bias
        if bias is not params.logit_bias and self._knows([*bias]):  # DRY's, for this one draw
            params = replace(params, logit_bias=bias)
        return asked._replace(position=branch.length - 1, params=params, edits=edits)

    @cached_property
    def _params(self) -> SamplingParams:
        given = self._given_params
        return replace(given, allowed=self._fitted(given.allowed), top_logprobs=0)

    # Models with one tokenizer may pad their embeddings to different sizes.

    def _knows(self, tokens: Sequence[int]) -> bool:
        return max(tokens, default=0) < self._draft.vocab_size

    def _fitted(self, mask: bytes | None) -> bytes | None:
        size = self._draft.vocab_size // 8 + 1
        return mask and mask[:size].ljust(size, b"\0")
