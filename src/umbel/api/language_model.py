"""A loaded model, and everything that can be asked of it."""

# An empty list fits both one prompt and a batch. No other argument is in doubt.
# mypy: disable-error-code="overload-overlap"

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from umbel.api.adapters import AdaptableRunner, AdapterInfo
from umbel.api.branch import Branch
from umbel.api.continuations import scoring_tasks
from umbel.api.futures import gather, wait
from umbel.api.info import ModelInfo, Statistics, statistics_of
from umbel.api.preparation import Call, Preparer
from umbel.api.prompts import AnyPrompts, OnePrompt, Prompts, token_id_lists
from umbel.api.stream import Stream
from umbel.arguments import GenerateArgs, PerplexityArgs, PrefillArgs, ScoreArgs
from umbel.checkpoints.checkpoint import Checkpoint
from umbel.decoding.beam_search import beam_search, diverse_beam_search
from umbel.decoding.sampling import sample
from umbel.decoding.scoring import Snapshot, extend, perplexity, score
from umbel.decoding.stochastic_beam_search import stochastic_beam_search
from umbel.decoding.task import Prompt, Task
from umbel.engine.thread import EngineThread
from umbel.errors import OptionError, UmbelError, warn
from umbel.options import Options
from umbel.protocols import Draft, Method, Runner, Steps, Tree
from umbel.results import Event, Generation
from umbel.text.replies.format import ReplyFormat

if TYPE_CHECKING:
    from umbel.api.async_stream import AsyncStream

_DEFAULT_WIDTH = 4


class LanguageModel:
    """Made by `load` or `from_torch`. Threads and tasks can share one, and are batched together.

    A prompt is text, token ids, a list of messages or a branch. A batch is a list of prompts, or a
    2-D array with `attention_mask=` or `pad_id=`. docs/options.md lists the options.
    """

    def __init__(
        self, checkpoint: Checkpoint, runner: Runner, info: ModelInfo, draft: Draft | None = None
    ) -> None:
        self.info = info
        self.tokenizer = checkpoint.tokenizer
        self.eos_token_ids = list(checkpoint.eos_token_ids)
        self.vocab_size = info.vocab_size
        self.context_length = info.context_length
        self.chat_template = checkpoint.chat_template.source if checkpoint.chat_template else None
        self._preparer = Preparer(checkpoint)
        self._thread = EngineThread(runner, draft)
        weakref.finalize(self, self._thread.stop)

    def _reply_format(self, adapter: str | None = None) -> ReplyFormat | None:
        """How its replies mark reasoning and tool calls, if it has a chat template."""
        variant = self._preparer.adapters[adapter]
        return variant.reply_format if variant.chat_template else None

    @overload
    def generate(self, prompt: OnePrompt = "", **options: Unpack[GenerateArgs]) -> Generation: ...
    @overload
    def generate(self, prompt: Prompts, **options: Unpack[GenerateArgs]) -> list[Generation]: ...
    @overload
    def generate(self, prompt: AnyPrompts, **options: Unpack[GenerateArgs]) -> Any: ...
    def generate(self, prompt: AnyPrompts = "", **options: Any) -> Any:
        """Continue a prompt. A batch gives a list, in order. With `width`, it is `beam_search`."""
        return wait(self.submit(prompt, **options))

    def submit(self, prompt: AnyPrompts = "", **options: Unpack[GenerateArgs]) -> Future[Any]:
        """Start `generate`, and return a future of its result. Cancelling that stops the work."""
        return self._start(prompt, options, None)

    def stream(self, prompt: AnyPrompts = "", **options: Unpack[GenerateArgs]) -> Stream:
        """Like `generate`, with an event for each token as it is drawn."""
        return Stream(partial(self._start, prompt, options))

    @overload
    async def agenerate(
        self, prompt: OnePrompt = "", **options: Unpack[GenerateArgs]
    ) -> Generation: ...
    @overload
    async def agenerate(
        self, prompt: Prompts, **options: Unpack[GenerateArgs]
    ) -> list[Generation]: ...
    @overload
    async def agenerate(self, prompt: AnyPrompts, **options: Unpack[GenerateArgs]) -> Any: ...
    async def agenerate(self, prompt: AnyPrompts = "", **options: Any) -> Any:
        """`generate` for asyncio. Cancelling the task stops the work."""
        from umbel.api.async_stream import outcome_of  # only these pay for importing asyncio

        return await outcome_of(partial(self._start, prompt, options, None))

    def astream(self, prompt: AnyPrompts = "", **options: Unpack[GenerateArgs]) -> "AsyncStream":
        """`stream` for asyncio."""
        from umbel.api.async_stream import AsyncStream

        return AsyncStream(partial(self._start, prompt, options))

    @overload
    def beam_search(
        self, prompt: OnePrompt = "", **options: Unpack[GenerateArgs]
    ) -> Generation: ...
    @overload
    def beam_search(self, prompt: Prompts, **options: Unpack[GenerateArgs]) -> list[Generation]: ...
    @overload
    def beam_search(self, prompt: AnyPrompts, **options: Unpack[GenerateArgs]) -> Any: ...
    def beam_search(self, prompt: AnyPrompts = "", **options: Any) -> Any:
        """The `n` best of `width` beams or, with a temperature, `n` distinct samples."""
        if options.get("width") is None:
            options["width"] = _DEFAULT_WIDTH
        return self.generate(prompt, **options)

    @overload
    def score(
        self, prompt: OnePrompt, continuations: Any, **options: Unpack[ScoreArgs]
    ) -> Generation: ...
    @overload
    def score(
        self, prompt: Prompts, continuations: Any, **options: Unpack[ScoreArgs]
    ) -> list[Generation]: ...
    @overload
    def score(
        self, prompt: AnyPrompts, continuations: Any, **options: Unpack[ScoreArgs]
    ) -> Any: ...
    def score(self, prompt: AnyPrompts, continuations: Any, **options: Any) -> Any:
        """A completion for each continuation, text or token ids, in the order given."""
        return wait(self.submit_score(prompt, continuations, **options))

    def submit_score(
        self, prompt: AnyPrompts, continuations: Any, **options: Unpack[ScoreArgs]
    ) -> Future[Any]:
        """As `submit`, for `score`."""
        call = self._call("score", prompt, options)
        tasks = scoring_tasks(self._preparer, call, continuations)
        methods, prompts = [partial(score, *work) for work in tasks], [t.prompt for t, _ in tasks]
        return self._submit(methods, prompts, as_list=call.is_batch)

    @overload
    def perplexity(self, text: OnePrompt, **options: Unpack[PerplexityArgs]) -> float: ...
    @overload
    def perplexity(self, text: Prompts, **options: Unpack[PerplexityArgs]) -> list[float]: ...
    @overload
    def perplexity(self, text: AnyPrompts, **options: Unpack[PerplexityArgs]) -> Any: ...
    def perplexity(self, text: AnyPrompts, **options: Any) -> Any:
        """Of a text of any length, in windows of the context's length that are `stride` apart."""
        call = self._call("perplexity", text, options)
        tasks = self._preparer.tasks(call)
        if any(len(task.prompt.tokens) < 2 for task in tasks):
            raise OptionError("perplexity needs at least 2 tokens: the first is not predicted.")
        methods = [partial(perplexity, task) for task in tasks]
        return wait(self._submit(methods, [task.prompt for task in tasks], as_list=call.is_batch))

    def encode(self, prompt: OnePrompt, **options: Unpack[PrefillArgs]) -> list[int]:
        """The token ids that a prompt of any form and length stands for."""
        call = self._call("prefill", [prompt], options)
        return self._preparer.prompt(call.prompts[0], call.options[0]).given

    @overload
    def prefill(self, prompt: OnePrompt = "", **options: Unpack[PrefillArgs]) -> Branch: ...
    @overload
    def prefill(self, prompt: Prompts, **options: Unpack[PrefillArgs]) -> list[Branch]: ...
    @overload
    def prefill(self, prompt: AnyPrompts, **options: Unpack[PrefillArgs]) -> Any: ...
    def prefill(self, prompt: AnyPrompts = "", **options: Any) -> Any:
        """Read a prompt, and return a branch to build on. A batch gives a list."""
        call = self._call("prefill", prompt, options)
        tasks = self._preparer.tasks(call)
        extensions = self._extend([(task.prompt, []) for task in tasks])
        branches = [Branch(self, snapshot) for snapshot, _ in extensions]
        return branches if call.is_batch else branches[0]

    def advance(
        self, branches: Sequence[Branch], tokens: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        """Extend each branch by its tokens, in one batch. Returns their log-probabilities.

        If it raises, no branch has changed.
        """
        if not isinstance(branches, Sequence) or not all(isinstance(b, Branch) for b in branches):
            raise OptionError("advance takes a list of branches, and a list of ids for each.")
        if len(set(branches)) < len(branches):
            raise OptionError("advance got the same branch twice. Fork it first.")
        additions = token_id_lists(tokens, len(branches), self.vocab_size)
        before = [branch._state(self) for branch in branches]
        moving = [index for index, added in enumerate(additions) if added]
        for index in moving:
            length = len(before[index].prompt.tokens) + len(additions[index])
            self._preparer.check_length(length, None, "The branch would have")
        extensions = self._extend([(before[index].prompt, additions[index]) for index in moving])
        logprobs: list[list[float]] = [[] for _ in branches]
        for index, (snapshot, rest) in zip(moving, extensions, strict=True):
            first = before[index].logits.item(additions[index][0]) - before[index].log_normaliser
            logprobs[index] = [first, *rest]
            if branches[index]._snapshot is not None:  # else another thread released it meanwhile
                branches[index]._snapshot = snapshot
        return logprobs

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        """Those that requests can choose now, by name."""
        return self._preparer.adapters.info

    def load_adapter(self, source: str | os.PathLike[str], name: str) -> AdapterInfo:
        """Let requests choose a LoRA that PEFT saved, with `adapter=name`. Others run meanwhile."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise OptionError(f"source={source!r}: should be a hub name or a path.")
        adapters = self._preparer.adapters
        runner = self._thread.between_steps(lambda engine: engine.runner).result()
        variant = adapters.read(
            os.fspath(source), name, lambda made: cast(AdaptableRunner, runner).pack_adapter(made)
        )
        if self.info.kernels == "triton":
            self._leave_the_triton_kernels(runner)
        adapters.add(name, variant)
        assert variant.info
        return variant.info

    def unload_adapter(self, name: str, *, wait: bool = False) -> None:
        """It refuses while a call uses the adapter. With `wait`, no new call can choose it, and
        this returns once those that did have ended."""
        if not isinstance(name, str):
            raise OptionError(f"name={name!r}: should be the name of a loaded adapter.")
        if wait and self._thread.is_current:
            raise UmbelError("A processor cannot wait for its own model, which is waiting for it.")
        self._preparer.adapters.remove(name, wait=wait)

    def statistics(self) -> Statistics:
        """What the engine is doing now, and how full its cache is."""
        return statistics_of(self._thread)

    def expect_others(self) -> None:
        """Keep even a lone call's steps short, so that the next call starts sooner."""
        self._thread.between_steps(lambda engine: setattr(engine, "expects_others", True)).result()

    def refresh(self) -> None:
        """Read a live module's weights again. Those of a loaded model never change."""

    def close(self) -> None:
        """Stop the engine and free the model. Requests that are still running fail."""
        self._thread.close()
        self._preparer.adapters.clear()  # which hold on to the weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LanguageModel {self.info.source} in {self.info.dtype}>"

    def _leave_the_triton_kernels(self, runner: Any) -> None:
        """For good, so that no request's operations depend on its neighbours."""
        warn(
            "Adapters run on the portable operations, and from now on so does every request. Those "
            "are slower, and results may vary with the batch. A merged adapter keeps the kernels."
        )
        self._thread.between_steps(lambda e: e.swap_runner(runner.without_kernels)).result()
        self.info = replace(self.info, kernels="portable", bit_identical=False, compiled=False)

    def _call(self, method: str, prompt: object, options: Mapping[str, Any]) -> Call:
        def unwrap(item: object) -> object:
            return item._state(self).prompt if isinstance(item, Branch) else item

        return self._preparer.call(method, prompt, options, unwrap)

    def _start(
        self, prompt: object, options: Mapping[str, Any], emit: Callable[[Event], None] | None
    ) -> Future[Any]:
        call = self._call("generate", prompt, options)
        tasks = self._preparer.tasks(call, emit)
        methods = [partial(_method_for(task.options), task) for task in tasks]
        return self._submit(methods, [task.prompt for task in tasks], as_list=call.is_batch)

    def _extend(self, work: list[tuple[Prompt, list[int]]]) -> list[tuple[Snapshot, list[float]]]:
        methods = [partial(extend, *each) for each in work]
        return list(wait(self._submit(methods, [prompt for prompt, _ in work])))

    def _submit(
        self, methods: Sequence[Method[Any]], prompts: Sequence[Prompt], *, as_list: bool = True
    ) -> Future[Any]:
        outcome, alive = gather(self._thread.submit(methods), as_list=as_list), [self]
        outcome.add_done_callback(lambda _: alive.clear())  # the model lives until then
        self._preparer.adapters.note_use((prompt.adapter for prompt in prompts), outcome)
        return outcome


def _method_for(options: Options) -> Callable[[Task, Tree], Steps[Generation]]:
    if options.width is None:
        return sample
    if options.effective_temperature > 0:
        return stochastic_beam_search
    return diverse_beam_search if options.groups > 1 else beam_search
