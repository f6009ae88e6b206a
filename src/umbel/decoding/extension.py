"""Extends a prompt by given tokens and keeps the branch: the method behind a user's own search."""

from collections.abc import Sequence
from typing import NamedTuple

from umbel.decoding.readings import check_finite, logprob_of
from umbel.decoding.task import Prompt
from umbel.protocols import Query, Row, Steps, Tree


class Extension(NamedTuple):
    prompt: Prompt  # the longer one
    logprobs: list[float]  # of the added tokens after the first
    logits: Row  # for the next token
    log_normaliser: float


def extend(prompt: Prompt, tokens: Sequence[int], tree: Tree) -> Steps[Extension]:
    """The prompt's own branch is left as it was, so a failure loses nothing."""
    branch = prompt.root(tree)
    branch.extend(tokens)
    queries = [Query(at, target=token) for at, token in enumerate(tokens[1:], len(prompt.tokens))]
    tree.ask(branch, [*queries, Query(len(branch.tokens) - 1, keep_row=True)])
    ((_, (*scored, last), _),) = yield
    check_finite(last)
    assert last.row is not None
    logprobs = [logprob_of(reading) for reading in scored]
    longer = Prompt(tuple(branch.tokens), prompt.source, tree.keep(branch))
    return Extension(longer, logprobs, last.row, last.log_normaliser)
