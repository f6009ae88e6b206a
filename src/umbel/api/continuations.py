"""The continuations of a `score` call as tokens, and where they part from their prompt."""

import reprlib
from dataclasses import replace
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from umbel.api.preparation import Call, Preparer, naming_prompt, parts_of
from umbel.api.prompts import listed, token_ids
from umbel.decoding.scoring import Given
from umbel.decoding.task import Task
from umbel.errors import OptionError
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import check_in_model, warn_of_losses


class _Spelt(NamedTuple):
    """A continuation as tokens."""

    text: str
    tokens: list[int]
    merged: int = 0  # how many of the prompt's last tokens those stand in for too


def scoring_tasks(
    preparer: Preparer, call: Call, continuations: object
) -> list[tuple[Task, list[Given]]]:
    lists = _lists(continuations, call)
    # An encoder's input, or a prompt in a frame, does not touch its continuations.
    apart = preparer.has_encoder or preparer.conventions.frame is not None
    prompts = [None if apart else prompt for prompt in call.prompts]
    contexts = call.prompts if apart else list(map(_context, prompts, lists))
    work = []
    for index, whole in enumerate(preparer.tasks(call._replace(prompts=contexts))):
        with naming_prompt(index, call):
            spelt = [
                _tokenise(preparer, whole, prompts[index], contexts[index], c) for c in lists[index]
            ]
            task, givens = _from_the_shared_tokens(preparer, whole, spelt)
            # The last token is predicted, never read.
            longest = len(task.prompt.tokens) + max(len(given.targets) for given in givens) - 1
            preparer.check_length(longest, task.options, "The prompt and a continuation need")
        work.append((task, givens))
    return work


def _from_the_shared_tokens(
    preparer: Preparer, task: Task, spelt: list[_Spelt]
) -> tuple[Task, list[Given]]:
    """A continuation may merge with the prompt's last tokens. Then all are scored from the last
    token that they share, so that their scores can be compared."""
    ends = preparer.end_tokens(task.options)
    if task.options.end and not ends:
        raise OptionError(
            "end=True needs an end token, and the model has none. Give an eos_token_id."
        )
    end_token, tokens = ends[0] if task.options.end else None, task.prompt.tokens
    shared = len(tokens) - max(each.merged for each in spelt)
    givens = [
        Given(text, [*tokens[shared : len(tokens) - merged], *own], end_token)
        for text, own, merged in spelt
    ]
    if shared == len(tokens):
        return task, givens
    if not (rest := tokens[:shared] or preparer.empty_prompt(task.options)):
        raise OptionError(
            "A continuation merges with the prompt's first token, and the model has no BOS to "
            "score that from. Give a longer prompt, or a bos_token_id."
        )
    return replace(task, prompt=replace(task.prompt, tokens=rest)), givens


def _context(prompt: object, continuations: list[Any]) -> object:
    """A word's token starts with its space, so a prompt's last spaces go to the continuations."""
    are_text = [isinstance(continuation, str) for continuation in continuations]
    if not isinstance(prompt, str) or not any(are_text):
        return prompt
    if prompt != prompt.rstrip() and not all(are_text):
        raise OptionError(
            "A prompt that ends in white space cannot take both texts and token ids as its "
            "continuations. Give one kind, or move the space to them."
        )
    return prompt.rstrip()


def _lists(continuations: object, call: Call) -> list[list[Any]]:
    """The continuations of each prompt. A batch has one list for all, or a list for each."""
    items: Any = [continuations] if isinstance(continuations, str) else listed(continuations)
    if not isinstance(items, list) or not items:
        raise OptionError(
            f"continuations should be a list of texts or of token ids, not {reprlib.repr(items)}."
        )
    items = [listed(item) for item in items]
    first = items[0]
    is_nested = isinstance(first, list) and first and isinstance(listed(first[0]), str | list)
    if not (call.is_batch and is_nested):
        return [items] * len(call.prompts)
    if len(items) != len(call.prompts) or not all(isinstance(i, list) and i for i in items):
        raise OptionError(
            f"continuations should be {len(call.prompts)} lists: one for each prompt."
        )
    return list(items)


def _tokenise(
    preparer: Preparer, task: Task, prompt: object, context: object, continuation: object
) -> _Spelt:
    tokenizer = task.tokenizer
    if not isinstance(continuation, str):
        tokens = token_ids(continuation, task.vocab_size)
        decoder = IncrementalDecoder(tokenizer, task.prompt.tokens)
        return _Spelt(decoder.push(*tokens) + decoder.flush(), tokens)
    parts = parts_of(continuation, tokenizer, task.options)
    joined = [prompt, *parts] if isinstance(prompt, str) else parts
    with preparer.long_texts.turn(joined, preparer.most_tokens(task.options)):
        tokens, merged = _encode(task, prompt, context, continuation, parts)
    check_in_model(tokenizer, tokens, task.vocab_size)
    # The model was trained on texts after that token, and `generate` gives them so.
    first = preparer.forced_first(task.prompt)
    if first is not None and not merged and tokens[:1] != [first]:
        tokens = [first, *tokens]
    return _Spelt(continuation, tokens, merged)


def _encode(
    task: Task, prompt: object, context: object, continuation: str, parts: list[str | int]
) -> tuple[list[int], int]:
    tokenizer = task.tokenizer.for_output
    if isinstance(prompt, str) and isinstance(context, str):
        parse_special = task.options.parse_special
        whole = tokenizer.encode(prompt + continuation, parse_special=parse_special)
        warn_of_losses(tokenizer, parts, whole)
        alone = tokenizer.encode(context, parse_special=parse_special)
        if whole == alone:  # the tokenizer dropped it, and it would score a perfect 0
            return tokenizer.encode_fragment(prompt[len(context) :] + continuation), 0
        shared = sum(takewhile(bool, map(eq, alone, whole)))
        return whole[shared:], len(alone) - shared
    if tokenizer.opens_text(task.prompt.tokens):
        tokens = tokenizer.encode_marked(parts)
    else:
        pieces = ([p] if isinstance(p, int) else tokenizer.encode_fragment(p) for p in parts)
        tokens = [token for piece in pieces for token in piece]
    warn_of_losses(tokenizer, parts, tokens)
    return tokens, 0
