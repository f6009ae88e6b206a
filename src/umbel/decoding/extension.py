"""Extends a prompt by given tokens and keeps the branch: the method behind a user's own search."""

from collections.abc import Sequence
from typing import NamedTuple

from umbel.decoding.sampler import check_finite, logprob_of
from umbel.decoding.task import Prompt
from umbel.protocols import LogitsRequest, Row, SamplingParams, Steps, Tree

_WHOLE_ROW = SamplingParams(keep_row=True)


class Extension(NamedTuple):
    prompt: Prompt  # the longer one
    logprobs: list[float]  # of the added tokens after the first
    logits: Row  # for the next token
    log_normaliser: float


def extend(prompt: Prompt, tokens: Sequence[int], tree: Tree) -> Steps[Extension]:
    """The prompt's own branch is left as it was, so a failure loses nothing."""
    branch = prompt.root(tree)
    branch.extend(tokens)
    targets = enumerate(tokens[1:], len(prompt.tokens))
    requests = [LogitsRequest(position, target=token) for position, token in targets]
    branch.ask([*requests, LogitsRequest(branch.length - 1, _WHOLE_ROW)])
    yield
    *scored, last = branch.results
    check_finite(last)
    assert last.row is not None
    logprobs = [logprob_of(result) for result in scored]
    longer = Prompt((*prompt.tokens, *tokens), prompt.source, tree.keep(branch))
    return Extension(longer, logprobs, last.row, last.log_normaliser)
