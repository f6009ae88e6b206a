"""The continuations of a `score` call as tokens, with the joint of lm-evaluation-harness."""

import reprlib
from typing import Any

from umbel.api.preparation import Call, Preparer, naming_prompt, parts_of
from umbel.api.prompts import listed, token_ids
from umbel.decoding.scoring import Given
from umbel.decoding.task import Task
from umbel.errors import OptionError
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import check_in_model, warn_of_losses


def scoring_tasks(
    preparer: Preparer, call: Call, continuations: object
) -> list[tuple[Task, list[Given]]]:
    ends = preparer.end_tokens(call.options)
    if call.options.end and not ends:
        raise OptionError(
            "end=True needs an end token, and the model has none. Give an eos_token_id."
        )
    end_token = ends[0] if call.options.end else None
    lists = _lists(continuations, call)
    # An encoder's input, or a prompt in a frame, does not touch its continuations.
    apart = preparer.has_encoder or preparer.conventions.frame is not None
    prompts = [None if apart else prompt for prompt in call.prompts]
    contexts = call.prompts if apart else list(map(_context, prompts, lists))
    work = []
    for index, task in enumerate(preparer.tasks(call._replace(prompts=contexts))):
        with naming_prompt(index, call):
            spelt = (
                _tokenise(preparer, task, prompts[index], contexts[index], c) for c in lists[index]
            )
            givens = [Given(text, tokens, end_token) for text, tokens in spelt]
            # The last token is predicted, never read.
            longest = len(task.prompt.tokens) + max(len(given.targets) for given in givens) - 1
            preparer.check_length(longest, call.options, "The prompt and a continuation need")
        work.append((task, givens))
    return work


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
) -> tuple[str, list[int]]:
    tokenizer = task.tokenizer
    if not isinstance(continuation, str):
        tokens = token_ids(continuation, task.vocab_size)
        decoder = IncrementalDecoder(tokenizer, task.prompt.tokens)
        return decoder.push(*tokens) + decoder.flush(), tokens
    parts = parts_of(continuation, tokenizer, task.options)
    joined = [prompt, *parts] if isinstance(prompt, str) else parts
    with preparer.long_texts.turn(joined, preparer.most_tokens(task.options)):
        tokens = _encode(task, prompt, context, continuation, parts)
    check_in_model(tokenizer, tokens, task.vocab_size)
    # The model was trained on texts after that token, and `generate` gives them so.
    first = preparer.forced_first(task.prompt)
    return continuation, tokens if first is None or tokens[:1] == [first] else [first, *tokens]


def _encode(
    task: Task, prompt: object, context: object, continuation: str, parts: list[str | int]
) -> list[int]:
    tokenizer = task.tokenizer.for_output
    if isinstance(prompt, str) and isinstance(context, str):
        parse_special = task.options.parse_special
        whole = tokenizer.encode(prompt + continuation, parse_special=parse_special)
        warn_of_losses(tokenizer, parts, whole)
        tokens = whole[len(tokenizer.encode(context, parse_special=parse_special)) :]
        # A continuation that merges into the prompt's last token would score a perfect 0.
        return tokens or tokenizer.encode_fragment(prompt[len(context) :] + continuation)
    if tokenizer.opens_text(task.prompt.tokens):
        tokens = tokenizer.encode_marked(parts)
    else:
        pieces = ([p] if isinstance(p, int) else tokenizer.encode_fragment(p) for p in parts)
        tokens = [token for piece in pieces for token in piece]
    warn_of_losses(tokenizer, parts, tokens)
    return tokens
