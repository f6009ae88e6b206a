"""From a call's prompts and options to checked tasks. This runs on the caller's thread."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from umbel.api.prompts import is_conversation, split_batch, token_ids
from umbel.checkpoints.checkpoint import Checkpoint
from umbel.decoding.randomness import fresh_seed, prompt_seed
from umbel.decoding.task import Prompt, Task
from umbel.errors import OptionError
from umbel.options import Options
from umbel.results import Event
from umbel.text.tokenizer import Tokenizer


class Preparer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._chat_template = checkpoint.chat_template
        self._vocab_size = checkpoint.architecture.vocab_size
        self._context_length = checkpoint.architecture.context_length
        self._eos_token_ids = checkpoint.eos_token_ids
        self._bos_token_id = checkpoint.bos_token_id
        self._spellable = _spellable(self._tokenizer, self._vocab_size)

    def tasks(
        self,
        prompts: object,
        arguments: Mapping[str, Any],
        resolve: Callable[[Any], Any],
        emit: Callable[[Event], None] | None = None,
    ) -> tuple[list[Task], bool]:
        """A task for each prompt, and whether they are a batch. `resolve` unwraps branches."""
        values = dict(arguments)
        padding = values.pop("attention_mask", None), values.pop("pad_id", None)
        options = Options.parse(values)
        options.check(self._vocab_size)
        items, is_batch = split_batch(prompts, *padding)
        ends = self._eos_token_ids if options.eos_token_id is None else options.eos_token_id
        tasks = []
        for index, (item, seed) in enumerate(zip(items, _seeds(options, len(items)), strict=True)):
            try:
                prompt = self._prompt(resolve(item), options)
            except OptionError as error:
                raise OptionError(f"Prompt {index}: {error}" if len(items) > 1 else error) from None
            room = self._context_length - len(prompt.tokens)
            tasks.append(
                Task(
                    prompt=prompt,
                    index=index,
                    seed=seed,
                    options=options,
                    max_tokens=room
                    if options.max_tokens is None
                    else min(options.max_tokens, room),
                    end_tokens=frozenset(ends),
                    tokenizer=self._tokenizer,
                    vocab_size=self._vocab_size,
                    spellable=self._spellable,
                    emit=emit,
                )
            )
        return tasks, is_batch

    def check_length(self, tokens: int) -> None:
        if tokens > self._context_length:
            raise OptionError(
                f"The prompt has {tokens} tokens, but the model's context holds "
                f"{self._context_length}. Shorten it."
            )

    def _prompt(self, item: object, options: Options) -> Prompt:
        if isinstance(item, Prompt):
            return item
        tokens = self._encode(item, options)
        if options.bos_token_id is not None and (item == "" or not tokens):
            tokens = [options.bos_token_id]
        elif not tokens:
            if self._bos_token_id is None:
                raise OptionError(
                    "The prompt is empty, and the model has no BOS. Give text or a bos_token_id."
                )
            tokens = [self._bos_token_id]
        self.check_length(len(tokens))
        return Prompt(tuple(tokens))

    def _encode(self, item: Any, options: Options) -> list[int]:
        if isinstance(item, str):
            return self._tokenizer.encode(item, parse_special=options.parse_special)
        if is_conversation(item):
            if self._chat_template is None:
                raise OptionError(
                    "The model has no chat template, so it cannot take messages. Give it plain "
                    "text, or load it with a chat_template."
                )
            return self._chat_template.encode(item)
        if isinstance(item, list):
            return token_ids(item, self._vocab_size)
        raise OptionError(
            f"A prompt is text, token ids, messages or a branch, not {reprlib.repr(item)}."
        )


def _seeds(options: Options, prompts: int) -> list[int]:
    if not isinstance(options.seed, list):
        seed = fresh_seed() if options.seed is None else options.seed
        return [prompt_seed(seed, index) for index in range(prompts)]
    if len(options.seed) != prompts:
        raise OptionError(
            f"seed lists {len(options.seed)} seeds for {prompts} prompts. "
            "Give one for each, or a single number."
        )
    return options.seed


def _spellable(tokenizer: Tokenizer, vocab_size: int) -> bytes | None:
    """A padded vocabulary has ids that the tokenizer lacks. They must never be drawn."""
    known = np.arange(vocab_size) < tokenizer.size
    known[list(tokenizer.missing_ids())] = False
    return None if known.all() else np.packbits(known, bitorder="little").tobytes()
