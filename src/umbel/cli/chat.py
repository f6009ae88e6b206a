"""`umbel chat`."""

import sys
from typing import Any

import click

import umbel
from umbel.cli.flags import as_flags, checked, given, load_model, model_flags, option_flags
from umbel.cli.prompt_input import ask_until_the_end
from umbel.cli.samples import (
    Clock,
    as_replies,
    blank_samples,
    grow,
    print_in_order,
    showing_reasoning,
    stats_flag,
)
from umbel.compatibility import TAKES

_NOT_IN_A_CHAT = {"n", "top_logprobs", "prompt_logprobs", "bos_token_id", "parse_special"}
_NOT_IN_A_CHAT |= {"continue_final_message", "token_healing", "logprobs_mode"}
_REPLY_SHARE = 4  # a quarter of the context is kept for the reply


@click.command(
    params=[
        click.Option(["--system"], help="The system message."),
        stats_flag(),
        *(f for f in option_flags("generate", max_tokens="none") if f.name not in _NOT_IN_A_CHAT),
        *model_flags(),
    ]
)
def chat(system: str | None, stats: bool, **flags: Any) -> None:
    """Talk to a model, a line for each turn, until Ctrl-D."""
    options = {"max_tokens": None} | given(flags)
    checked("generate", options)
    with load_model(flags) as model:
        conversation = _Conversation(model, options, system, stats)
        if sys.stdin.isatty():
            _notice(f"{model.info.source}. Ctrl-C stops a reply, and Ctrl-D ends the chat.")
        if model.info.model_defaults and "model_defaults" not in options:
            settings = as_flags(model.info.model_defaults)
            _notice(f"The model's makers suggest {settings}. --model-defaults takes those.")
        ask_until_the_end(conversation.reply)


class _Conversation:
    """Each turn sends all the messages. The engine's prefix cache has the earlier ones."""

    def __init__(
        self, model: "umbel.LanguageModel", options: dict[str, Any], system: str | None, stats: bool
    ) -> None:
        self._model, self._options, self._stats = model, options, stats
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        self._unanswered: list[umbel.ToolCall] = []  # the next lines are their results
        self._context = options.get("context_length", model.context_length)
        # A missing template or a bad option should show before anything is typed.
        trial = {**options, "max_tokens": 0, "min_tokens": 0}
        model.generate([*self._system, {"role": "user", "content": ""}], **trial)

    def reply(self, text: str) -> None:
        if not text.strip():
            return
        message = {"role": "user", "content": text}
        if self._unanswered:
            call = self._unanswered[0]
            message |= {"role": "tool", "tool_call_id": call.id, "name": call.name}
        if len(self._unanswered) > 1:
            self._turns, self._unanswered = self._that_fit(message), self._unanswered[1:]
        else:
            self._answer(self._that_fit(message))
        if self._unanswered:
            _notice(f"Type the result of {self._unanswered[0].name} ({self._unanswered[0].id}).")

    def _answer(self, turns: list[dict[str, Any]]) -> None:
        clock, (reply,) = Clock(), blank_samples([""], 1)
        with self._model.stream(self._system + turns, **self._options) as stream:
            events = as_replies(showing_reasoning(clock.watch(stream)))
            try:
                print_in_order([reply], grow([reply], events, 1))
            finally:  # a reply that Ctrl-C cut short was still said
                if reply.text or reply.finished:
                    self._turns = [*turns, {"role": "assistant", "content": reply.text}]
                    self._unanswered = []
            generation = stream.result()
        (completion,) = generation.completions
        self._turns, self._unanswered = [*turns, completion.message], completion.tool_calls
        if completion.finish_reason == "length":
            _notice("The reply was cut off at max_tokens, or at the context's edge.")
        if self._stats:
            _notice(clock.report([generation]))
        if sys.stdout.isatty():
            click.echo()

    def _that_fit(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """The turns with this one. An exchange runs from one of the user's turns to the next."""
        turns = [*self._turns, message]
        framing = {name: self._options[name] for name in self._options.keys() & TAKES["prefill"]}
        reserved = min(self._options["max_tokens"] or self._context, self._context // _REPLY_SHARE)
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        for start in starts:
            length = len(self._model.encode(self._system + turns[start:], **framing))
            if length <= self._context - reserved:
                break
        if length >= self._context:
            raise umbel.OptionError(
                f"The message makes {length} tokens, but the context holds {self._context}. "
                "Shorten it."
            )
        if dropped := starts.index(start):
            _notice(f"The context is full: dropped the oldest {dropped} of the exchanges.")
        return turns[start:]


def _notice(text: str) -> None:
    click.secho(text, dim=True, err=True)
