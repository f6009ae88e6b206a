"""From a call's prompts and options to checked tasks. This runs on the caller's thread."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from umbel.api.adapters import Adapters
from umbel.api.lexicon import Lexicon
from umbel.api.model_defaults import defaults_taken
from umbel.api.prompts import is_conversation, own_options, split_batch, token_ids
from umbel.api.replies import Replies
from umbel.checkpoints.checkpoint import Checkpoint
from umbel.compatibility import (
    TAKES,
    check_against_model,
    check_options,
    check_schemas,
    check_without_messages,
)
from umbel.decoding.bad_words import BadWords
from umbel.decoding.constraints import Constraint
from umbel.decoding.dry import Breakers, Repeats
from umbel.decoding.grammars import ConstraintCompiler, Matcher
from umbel.decoding.masks import packed
from umbel.decoding.penalties import Ngrams
from umbel.decoding.randomness import fresh_seed, prompt_seed
from umbel.decoding.task import Prompt, Task, Window
from umbel.errors import OptionError
from umbel.options import FOR_THE_TEMPLATE, Options
from umbel.results import Event
from umbel.text.long_texts import LongTexts, too_long
from umbel.text.messages import check_no_media, checked_message
from umbel.text.tokenizer import Tokenizer, check_in_model, warn_of_losses


class Call(NamedTuple):
    prompts: list[Any]  # as given, but with a `Prompt` for each branch
    options: list[Options]  # for each prompt: all the same object, unless `per_prompt` was given
    seeds: list[int]
    is_batch: bool
    method: str


class _TaskPlan(NamedTuple):
    """What the prompts with the same options share."""

    options: Options
    end_tokens: frozenset[int]
    constraint: Callable[..., Constraint | None]
    replies: Replies | None
    bad_words: BadWords | None
    breakers: Breakers | None


class Preparer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = checkpoint.tokenizer
        self.vocab_size = checkpoint.architecture.vocab_size
        self.has_encoder = bool(checkpoint.architecture.encoder)
        self.conventions = checkpoint.saved.conventions
        self.long_texts = LongTexts(self.tokenizer)
        self.adapters = Adapters(checkpoint)
        self._context_length = checkpoint.architecture.context_length
        self._bos_token_id = checkpoint.bos_token_id
        self._model_defaults = checkpoint.saved.sampling_defaults
        self._rules = checkpoint.output_rules
        encoder = checkpoint.architecture.encoder
        self._longest_source = (encoder.learned_positions or None) if encoder else None
        self._spellable = _spellable(self.tokenizer, self.vocab_size, self._rules.banned)
        self._constraints = ConstraintCompiler(self.tokenizer.for_output, self.vocab_size)
        self._lexicon = Lexicon(self.tokenizer.for_output, self.vocab_size, self._spellable)

    def call(
        self,
        method: str,
        prompts: object,
        arguments: Mapping[str, Any],
        unwrap: Callable[[Any], Any],
    ) -> Call:
        """With a `width`, the method "generate" is a beam search."""
        values = dict(arguments)
        padding = values.pop("attention_mask", None), values.pop("pad_id", None)
        per_prompt = values.pop("per_prompt", None)
        # With `per_prompt`, the shared options need only fit together with each prompt's own.
        shared = self._options(method, values) if per_prompt is None else Options.parse(values)
        items, is_batch = split_batch(prompts, *padding)
        options, seeds = [shared] * len(items), _seeds(shared, len(items))
        call = Call(list(map(unwrap, items)), options, seeds, is_batch, method)
        for index, own in enumerate(own_options(per_prompt, len(items), is_batch=is_batch)):
            with naming_prompt(index, call):
                options[index] = self._options(method, values | own)
                if "seed" in own:
                    seeds[index] = _own_seed(options[index])
        for index, item in enumerate(call.prompts):  # a branch goes on with its own adapter
            if isinstance(item, Prompt) and item.adapter and options[index].adapter is None:
                options[index] = options[index].model_copy(update={"adapter": item.adapter.name})
        return call

    def tasks(self, call: Call, emit: Callable[[Event], None] | None = None) -> list[Task]:
        matcher = cache(self._constraints.matcher)
        has_chats = any(map(is_conversation, call.prompts))
        may_reply = has_chats and "max_tokens" in TAKES[call.method]
        are_own = len(set(map(id, call.options))) > 1
        tasks, plan = [], None
        for index, options in enumerate(call.options):
            with naming_prompt(index, call):
                prompt = self._fitting_prompt(call.prompts[index], options, call.method)
                context = options.context_length or self._context_length
                max_tokens = _max_tokens(options, context - len(prompt.tokens))
            # What the shared options cannot do is no one prompt's fault.
            with naming_prompt(index, call, is_own=are_own):
                if plan is None or plan.options is not options:
                    plan = self._plan(options, matcher, may_reply=may_reply)
                tasks.append(self._task(call, index, plan, prompt, max_tokens, emit))
        return tasks

    def end_tokens(self, options: Options) -> list[int]:
        given = options.eos_token_id
        return list(self.adapters[options.adapter].eos_token_ids if given is None else given)

    def empty_prompt(self, options: Options) -> tuple[int, ...]:
        """What one starts from, if the model has such a token."""
        start = self._bos_token_id if options.bos_token_id is None else options.bos_token_id
        return () if start is None else (start,)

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
        adapter = self.adapters[options.adapter].adapter
        if isinstance(item, Prompt):  # with another adapter, a branch's tokens are read again
            return item if item.adapter is adapter else replace(item, lease=None, adapter=adapter)
        most = self._longest_source if self.has_encoder else self.most_tokens(options)
        tokens = self._encode(item, options, most if must_fit else None)
        if self.has_encoder:
            start = self._bos_token_id if options.bos_token_id is None else options.bos_token_id
            if not (source := tokens or self.tokenizer.encode("")):
                raise OptionError("The prompt is empty, so the encoder has nothing to read.")
            return Prompt((start or 0,), tuple(source), adapter=adapter)
        if options.bos_token_id is not None and (item == "" or not tokens):
            tokens = [options.bos_token_id]
        elif not tokens:
            if self._bos_token_id is None:
                raise OptionError(
                    "The prompt is empty, and the model has no BOS. Give text or a bos_token_id."
                )
            tokens = [self._bos_token_id]
        return Prompt(tuple(tokens), adapter=adapter)

    def _options(self, method: str, given: Mapping[str, Any]) -> Options:
        values = dict(given)
        if method == "generate" and values.get("width") is not None:
            method = "beam_search"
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
        if self.has_encoder and options.token_healing:
            raise OptionError(
                "token_healing needs a model that continues its prompt, and one with an encoder "
                "does not. Leave it out."
            )
        return options

    def _fitting_prompt(self, item: object, options: Options, method: str) -> Prompt:
        if method == "perplexity":
            return self.prompt(item, options)
        prompt = self.prompt(item, options, must_fit=True)
        self.check_length(len(prompt.tokens), options)
        self._check_source(len(prompt.source))
        if method != "generate" or not self._is_continued(item, prompt, options):
            return prompt
        if options.token_healing:
            return self._healed(prompt, options)
        if options.max_tokens != 0 and (isinstance(item, str) or is_conversation(item)):
            self._lexicon.warn_of_a_last_space(prompt.tokens[-1])
        return prompt

    def _is_continued(self, item: Any, prompt: Prompt, options: Options) -> bool:
        """Whether the output goes on from the caller's own last token, and not a template's."""
        if self.has_encoder or self.forced_first(prompt) is not None:
            return False
        if isinstance(item, str):
            return bool(item) and self.conventions.frame is None
        if not is_conversation(item):
            return True
        return options.continue_final_message and bool(checked_message(item[-1], 0)["content"])

    def _healed(self, prompt: Prompt, options: Options) -> Prompt:
        """Without its last token, unless that is no plain text or nothing could come before it."""
        healed = self._lexicon.healed(prompt.tokens[-1], self.end_tokens(options))
        rest = prompt.tokens[:-1] or self.empty_prompt(options)
        return Prompt(rest, adapter=prompt.adapter, healed=healed) if healed and rest else prompt

    def _plan(
        self, options: Options, matcher: Callable[[str, str], Matcher], *, may_reply: bool
    ) -> _TaskPlan:
        ends, variant = frozenset(self.end_tokens(options)), self.adapters[options.adapter]
        may_reply = may_reply and variant.chat_template is not None
        return _TaskPlan(
            options,
            ends,
            cache(partial(self._constraints.compile, options, matcher, can_end=bool(ends))),
            Replies(variant.reply_format, matcher, options, ends) if may_reply else None,
            self._lexicon.bad_words(options, ends),
            self._lexicon.breakers(options),
        )

    def _task(
        self,
        call: Call,
        index: int,
        plan: _TaskPlan,
        prompt: Prompt,
        max_tokens: int,
        emit: Callable[[Event], None] | None,
    ) -> Task:
        options, tokens, healed = plan.options, prompt.tokens, prompt.healed
        first = None if healed else self.forced_first(prompt)
        is_reply = is_conversation(given := call.prompts[index])
        reply = plan.replies.start(given, prompt) if plan.replies and is_reply else None
        opens_text = not healed and self.tokenizer.opens_text(tokens)
        start = {"opens_text": opens_text, "healed": healed.text if healed else "", "lead": first}
        parser, constraint = reply or (None, plan.constraint(**start))
        forced = {} if first is None else {0: first}
        # A text that is cut short would not meet a constraint, or spell the healed token again.
        if not constraint and not (healed and max_tokens == 1):
            forced |= self._forced_last(options, plan.end_tokens, max_tokens)
        task = Task(
            options=options,
            end_tokens=plan.end_tokens,
            tokenizer=self.tokenizer,
            vocab_size=self.vocab_size,
            spellable=self._spellable,
            window=Window(options.context_length or self._context_length, options.context_stride),
            emit=emit,
            prompt=prompt,
            index=index,
            seed=call.seeds[index],
            max_tokens=max_tokens,
            constraint=constraint,
            ngrams=Ngrams(options.no_repeat_ngram, tokens) if options.no_repeat_ngram else None,
            repeats=Repeats(options, plan.breakers, tokens) if plan.breakers else None,
            bad_words=plan.bad_words.after(tokens) if plan.bad_words else None,
            forced=forced,
            parser=parser,
        )
        return self._as_reply(task) if is_reply else task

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
            variant = self.adapters[options.adapter]
            if (template := variant.chat_template) is None:
                raise OptionError(
                    "The model has no chat template, so it cannot take messages. Give it plain "
                    "text, or load it with a chat_template."
                )
            settings = {name: getattr(options, name) for name in FOR_THE_TEMPLATE}
            is_plain = bool(options.tools) and variant.reply_format.is_plain
            parts = template.render(item, plain_tools=is_plain, **settings)
            encode = partial(template.encode, parts)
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
def naming_prompt(index: int, call: Call, *, is_own: bool = True) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        is_named = is_own and len(call.prompts) > 1
        raise OptionError(f"Prompt {index}: {error}" if is_named else str(error)) from None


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
    return list(options.seed)


def _own_seed(options: Options) -> int:
    if not isinstance(options.seed, int):
        raise OptionError("A seed in per_prompt is for one prompt, so it should be one number.")
    return options.seed


def _spellable(tokenizer: Tokenizer, vocab_size: int, banned: Iterable[int]) -> bytes | None:
    """A padded vocabulary has ids that the tokenizer lacks. They must never be drawn."""
    known = np.arange(vocab_size) < tokenizer.size
    known[[*tokenizer.missing_ids(), *banned]] = False
    return None if known.all() else packed(known)
