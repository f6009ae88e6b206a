"""`umbel chat`."""

import sys
from typing import Any

import click

import umbel
from umbel.cli.flags import checked, given, load_model, model_flags, option_flags
from umbel.cli.prompt_input import ask_until_the_end
from umbel.cli.samples import Clock, blank_samples, grow, print_in_order, stats_flag

_NOT_IN_A_CHAT = ("n", "top_logprobs", "prompt_logprobs", "bos_token_id", "parse_special")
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
        ask_until_the_end(conversation.reply)


class _Conversation:
    """Each turn sends all the messages. The engine's prefix cache has the earlier ones."""

    def __init__(
        self, model: "umbel.LanguageModel", options: dict[str, Any], system: str | None, stats: bool
    ) -> None:
        self._model, self._options, self._stats = model, options, stats
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._context = options.get("context_length", model.context_length)
        # A missing template or a bad option should show before anything is typed.
        trial = {**options, "max_tokens": 0, "min_tokens": 0}
        model.generate([*self._system, {"role": "user", "content": ""}], **trial)

    def reply(self, text: str) -> None:
        if not text.strip():
            return
        turns = self._that_fit([*self._turns, {"role": "user", "content": text}])
        clock, (reply,) = Clock(), blank_samples([""], 1)
        with self._model.stream(self._system + turns, **self._options) as stream:
            if dropped := (len(self._turns) + 1 - len(turns)) // 2:
                _notice(f"The context is full: dropped the oldest {dropped} of the exchanges.")
            try:
                print_in_order([reply], grow([reply], clock.watch(stream), 1))
            finally:  # a reply that Ctrl-C cut short was still said
                if reply.text or reply.finished:
                    self._turns = [*turns, {"role": "assistant", "content": reply.text}]
            generation = stream.result()
        if generation.completions[0].finish_reason == "length":
            _notice("The reply was cut off at max_tokens, or at the context's edge.")
        if self._stats:
            _notice(clock.report([generation]))
        if sys.stdout.isatty():
            click.echo()

    def _that_fit(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        reserved = min(self._options["max_tokens"] or self._context, self._context // _REPLY_SHARE)
        while (length := len(self._model.encode(self._system + turns))) > self._context - reserved:
            if len(turns) == 1:
                break
            turns = turns[2:]
        if length >= self._context:
            raise umbel.OptionError(
                f"The message makes {length} tokens, but the context holds {self._context}. "
                "Shorten it."
            )
        return turns


def _notice(text: str) -> None:
    click.secho(text, dim=True, err=True)
