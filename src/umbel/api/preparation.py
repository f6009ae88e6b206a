"""From a call's prompts and options to checked tasks. This runs on the caller's thread."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from umbel.api.model_defaults import defaults_taken
from umbel.api.prompts import is_conversation, split_batch, token_ids
from umbel.api.replies import Replies
from umbel.checkpoints.checkpoint import Checkpoint
from umbel.compatibility import (
    TAKES,
    check_against_model,
    check_options,
    check_schemas,
    check_without_messages,
)
from umbel.decoding.grammars import ConstraintCompiler
from umbel.decoding.penalties import Ngrams
from umbel.decoding.randomness import fresh_seed, prompt_seed
from umbel.decoding.task import Prompt, Task, Window
from umbel.errors import OptionError
from umbel.options import FOR_THE_TEMPLATE, Options
from umbel.results import Event
from umbel.text.long_texts import LongTexts, too_long
from umbel.text.messages import check_no_media
from umbel.text.replies.format import ReplyFormat
from umbel.text.tokenizer import Tokenizer, check_in_model, warn_of_losses


class Call(NamedTuple):
    method: str
    options: Options
    prompts: list[Any]  # as given, but with a `Prompt` for each branch
    is_batch: bool


class Preparer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = checkpoint.tokenizer
        self.vocab_size = checkpoint.architecture.vocab_size
        self.has_encoder = bool(checkpoint.architecture.encoder)
        self.conventions = checkpoint.saved.conventions
        self.long_texts = LongTexts(self.tokenizer)
        self._chat_template = checkpoint.chat_template
        self._response_template = checkpoint.response_template
        self._context_length = checkpoint.architecture.context_length
        self._eos_token_ids = checkpoint.eos_token_ids
        self._bos_token_id = checkpoint.bos_token_id
        self._model_defaults = checkpoint.saved.sampling_defaults
        self._rules = checkpoint.output_rules
        encoder = checkpoint.architecture.encoder
        self._longest_source = (encoder.learned_positions or None) if encoder else None
        self._spellable = _spellable(self.tokenizer, self.vocab_size, self._rules.banned)
        self._constraints = ConstraintCompiler(self.tokenizer.for_output, self.vocab_size)

    def call(
        self,
        method: str,
        prompts: object,
        arguments: Mapping[str, Any],
        unwrap: Callable[[Any], Any],
    ) -> Call:
        values = dict(arguments)
        padding = values.pop("attention_mask", None), values.pop("pad_id", None)
        for name, default in self._defaults().items():
            if values.get(name) is None and name in TAKES[method]:
                values[name] = default
        options = Options.parse(values)
        if options.model_defaults and "model_defaults" in TAKES[method]:
            options = Options.parse(values | defaults_taken(self._model_defaults, options))
        check_options(method, options)
        check_schemas(options)
        size, any_length = min(self.tokenizer.size, self.vocab_size), self.conventions.any_length
        check_against_model(options, size, self._context_length, any_length=any_length)
        if self.has_encoder and (method == "perplexity" or options.prompt_logprobs):
            raise OptionError(
                f"{'prompt_logprobs' if options.prompt_logprobs else method} needs a model that "
                "predicts its prompt, and an encoder does not. Use score, with targets."
            )
        items, is_batch = split_batch(prompts, *padding)
        return Call(method, options, list(map(unwrap, items)), is_batch)

    def tasks(self, call: Call, emit: Callable[[Event], None] | None = None) -> list[Task]:
        options = call.options
        window = Window(options.context_length or self._context_length, options.context_stride)
        compiled = cache(partial(self._constraints.compile, options))
        ends, vocabulary = frozenset(self.end_tokens(options)), (self.vocab_size, self._spellable)
        task = partial(Task, options, ends, self.tokenizer, *vocabulary, window, emit)
        replies = self._replies(call, ends)
        tasks = []
        for index, seed in enumerate(_seeds(options, len(call.prompts))):
            with naming_prompt(index, call):
                must_fit = call.method != "perplexity"
                prompt = self.prompt(call.prompts[index], options, must_fit=must_fit)
                if must_fit:
                    self.check_length(len(prompt.tokens), options)
                    self._check_source(len(prompt.source))
                max_tokens = _max_tokens(options, window.length - len(prompt.tokens))
            first = self.forced_first(prompt)
            is_reply = is_conversation(given := call.prompts[index])
            reply = replies.start(given, prompt.tokens) if replies and is_reply else None
            opens_text = self.tokenizer.opens_text(prompt.tokens)
            parser, constraint = reply or (
                None,
                compiled(opens_text=opens_text, lead=first, can_end=bool(ends)),
            )
            forced = {} if first is None else {0: first}
            if not constraint:  # which would not be met by a text that is cut short
                forced |= self._forced_last(options, ends, max_tokens)
            size = options.no_repeat_ngram
            ngrams = Ngrams(size, prompt.tokens) if size else None
            ready = task(prompt, index, seed, max_tokens, constraint, ngrams, forced, parser)
            tasks.append(self._as_reply(ready) if is_reply else ready)
        return tasks

    def end_tokens(self, options: Options) -> list[int]:
        return list(self._eos_token_ids if options.eos_token_id is None else options.eos_token_id)

    def forced_first(self, prompt: Prompt) -> int | None:
        """The token that must follow, unless this is a branch whose output has begun."""
        return self._rules.first if len(prompt.tokens) == 1 else None

    def most_tokens(self, options: Options | None) -> int | None:
        """In a sequence, unless it may slide. Without options, in a branch, which cannot."""
        if options is None:
            return self._context_length
        return None if options.slides else options.context_length or self._context_length

    def check_length(
        self, tokens: int, options: Options | None, what: str = "The prompt has"
    ) -> None:
        if (most := self.most_tokens(options)) is not None and tokens > most:
            raise too_long(f"{what} {tokens}", most)

    def prompt(self, item: object, options: Options, *, must_fit: bool = False) -> Prompt:
        if not is_conversation(item):
            check_without_messages(options)
        if isinstance(item, Prompt):
            return item
        most = self._longest_source if self.has_encoder else self.most_tokens(options)
        tokens = self._encode(item, options, most if must_fit else None)
        if self.has_encoder:
            start = self._bos_token_id if options.bos_token_id is None else options.bos_token_id
            if not (source := tokens or self.tokenizer.encode("")):
                raise OptionError("The prompt is empty, so the encoder has nothing to read.")
            return Prompt((start or 0,), tuple(source))
        if options.bos_token_id is not None and (item == "" or not tokens):
            tokens = [options.bos_token_id]
        elif not tokens:
            if self._bos_token_id is None:
                raise OptionError(
                    "The prompt is empty, and the model has no BOS. Give text or a bos_token_id."
                )
            tokens = [self._bos_token_id]
        return Prompt(tuple(tokens))

    def _replies(self, call: Call, ends: Set[int]) -> Replies | None:
        generates = "max_tokens" in TAKES[call.method]
        if not (generates and self._chat_template and any(map(is_conversation, call.prompts))):
            return None
        return Replies(self.reply_format, self._constraints, call.options, ends)

    @cached_property
    def reply_format(self) -> ReplyFormat:
        assert self._chat_template is not None
        return ReplyFormat(self.tokenizer, self._chat_template.source, self._response_template)

    def _as_reply(self, task: Task) -> Task:
        """Unless a grammar rules, it also stops at the text that closes the model's turn."""
        if task.options.constraint_name or not self.conventions.chat_stop:
            return task
        stop = [*task.options.stop, *self.conventions.chat_stop]
        return replace(task, options=task.options.model_copy(update={"stop": stop}))

    def _forced_last(self, options: Options, ends: Set[int], max_tokens: int) -> dict[int, int]:
        """By its step. A caller's options outrank the model's rule."""
        last = self._rules.last
        may_end = not (options.never_end or options.ignore_eos) and options.min_tokens < max_tokens
        return {max_tokens - 1: last} if may_end and last is not None and last in ends else {}

    def _check_source(self, tokens: int) -> None:
        if self._longest_source and tokens > self._longest_source:
            raise too_long(f"The prompt has {tokens}", self._longest_source, encoder=True)

    def _defaults(self) -> dict[str, object]:
        slides = "slide" if self.conventions.slides else None
        return {"overflow": slides, "parse_special": self.conventions.parse_special}

    def _encode(self, item: Any, options: Options, most: int | None) -> list[int]:
        if isinstance(item, str):
            text = item and self.conventions.framed(item)
            parts = parts_of(text, self.tokenizer, options)
            encode = partial(self.tokenizer.encode, text, parse_special=options.parse_special)
        elif is_conversation(item):
            check_no_media(item)
            if self._chat_template is None:
                raise OptionError(
                    "The model has no chat template, so it cannot take messages. Give it plain "
                    "text, or load it with a chat_template."
                )
            settings = {name: getattr(options, name) for name in FOR_THE_TEMPLATE}
            is_plain = bool(options.tools) and self.reply_format.is_plain
            parts = self._chat_template.render(item, plain_tools=is_plain, **settings)
            encode = partial(self._chat_template.encode, parts)
        elif isinstance(item, list):
            return token_ids(item, self.vocab_size)
        else:
            raise OptionError(
                f"A prompt is text, token ids, messages or a branch, not {reprlib.repr(item)}."
            )
        with self.long_texts.turn(parts, most, encoder=self.has_encoder):
            ids = encode()
            check_in_model(self.tokenizer, ids, self.vocab_size)
            warn_of_losses(self.tokenizer, parts, ids)
        return ids


def parts_of(text: str, tokenizer: Tokenizer, options: Options) -> list[str | int]:
    return tokenizer.split_special(text) if options.parse_special else [text]


@contextmanager
def naming_prompt(index: int, call: Call) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(
            f"Prompt {index}: {error}" if len(call.prompts) > 1 else str(error)
        ) from None


def _max_tokens(options: Options, room: int) -> int:
    if options.max_tokens is not None:
        return options.max_tokens if options.slides else min(options.max_tokens, room)
    if options.slides and room <= 0:
        raise OptionError(
            "max_tokens=None runs to the context's edge, and the prompt is past it. Give a number."
        )
    return room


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


def _spellable(tokenizer: Tokenizer, vocab_size: int, banned: Iterable[int]) -> bytes | None:
    """A padded vocabulary has ids that the tokenizer lacks. They must never be drawn."""
    known = np.arange(vocab_size) < tokenizer.size
    known[[*tokenizer.missing_ids(), *banned]] = False
    return None if known.all() else np.packbits(known, bitorder="little").tobytes()
