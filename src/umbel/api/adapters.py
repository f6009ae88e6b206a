"""The adapters that a model has loaded, of which each request may choose one."""

import concurrent.futures
import reprlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from umbel.checkpoints.checkpoint import Checkpoint
from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.token_ids import ends_of_adapter
from umbel.checkpoints.tokenizer_files import with_settings_of
from umbel.errors import OptionError
from umbel.model.low_rank import Changes
from umbel.protocols import Lora
from umbel.text.chat import ChatTemplate
from umbel.text.replies.format import ReplyFormat
from umbel.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class AdapterInfo:
    source: str
    rank: int  # the highest of its matrices'
    weight_bytes: int
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool


class AdaptableRunner(Protocol):
    def pack_adapter(self, changes: Changes) -> tuple[object, int]:
        """The `weights` of a `Lora`, and their bytes. Any thread may call it, during a step too."""


@dataclass(frozen=True, eq=False)
class Variant:
    """The model alone or with one adapter, which may have taught it another way to chat."""

    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    response_template: object
    eos_token_ids: tuple[int, ...]
    adapter: Lora | None = None
    info: AdapterInfo | None = None
    calls: set[Future[Any]] = field(default_factory=set)  # that use it now

    @cached_property
    def reply_format(self) -> ReplyFormat:
        assert self.chat_template
        return ReplyFormat(self.tokenizer, self.chat_template.source, self.response_template)


class Adapters:
    """It keeps none of the checkpoint's tensors, so that their files are closed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        templates = checkpoint.chat_template, checkpoint.response_template
        self._base = Variant(checkpoint.tokenizer, *templates, checkpoint.eos_token_ids)
        self._family, self._model = checkpoint.saved.config, checkpoint.architecture
        self._text, self._settings = checkpoint.text, checkpoint.options
        self._loaded: dict[str, Variant] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str | None) -> Variant:
        """A name is only ever a key here, so no request can lead to a file."""
        if name is None:
            return self._base
        if (variant := self._loaded.get(name)) is None:
            names = list(self.info)
            other = f"Give one of {reprlib.repr(names)}" if names else "Leave it out"
            raise OptionError(
                f"adapter={reprlib.repr(name)} is not the name of a loaded adapter. {other}, "
                "or load it first, with load_adapter or --lora."
            )
        return variant

    @property
    def info(self) -> dict[str, AdapterInfo]:
        return {name: each.info for name, each in self._loaded.copy().items() if each.info}

    def read(
        self, source: str, name: str, pack: Callable[[Changes], tuple[object, int]]
    ) -> Variant:
        # Only an adapter pays for these imports.
        from umbel.checkpoints.adapters.peft_adapter import PeftAdapter
        from umbel.checkpoints.adapters.unmerged import changes_of, open_peft

        self._check_free(name)
        if reason := self._why_none():
            raise OptionError(
                f"The adapter {name!r} cannot be loaded, since {reason}. Merge one as the model "
                "loads, with adapter=."
            )
        path, config, tensors = open_peft(source)
        changes = changes_of(PeftAdapter(path, tensors, config, self._family), self._model)
        base, text = self._base, with_settings_of(tokenizer_folder(path.parent), self._text)
        template = base.chat_template
        if text != self._text and text.chat_template and not self._settings.chat_template:
            template = ChatTemplate(text.chat_template, text.tokenizer, text.named_tokens)
        own_ends = ends_of_adapter(path.parent, text, self._model.vocab_size)
        ends = tuple(dict.fromkeys(base.eos_token_ids + own_ends))
        weights, size = pack(changes)
        rank = max(len(a) for a, _ in changes.values())
        info = AdapterInfo(source, rank, size, ends, template is not None)
        adapter = Lora(name, weights)
        return Variant(base.tokenizer, template, text.response_template, ends, adapter, info)

    def add(self, name: str, variant: Variant) -> None:
        with self._lock:
            self._check_free(name)
            self._loaded[name] = variant

    def remove(self, name: str, *, wait: bool) -> None:
        with self._lock:
            calls = [call for call in self[name].calls.copy() if not call.done()]
            if calls and not wait:
                raise OptionError(
                    f"The adapter {name!r} is in use by {len(calls)} unfinished call(s). Let them "
                    "end or cancel them, or give wait=True."
                )
            del self._loaded[name]
        concurrent.futures.wait(calls)

    def clear(self) -> None:
        self._loaded.clear()

    def note_use(self, adapters: Iterable[Lora | None], call: Future[Any]) -> None:
        """A call holds its adapters, so one that starts during an unloading is not harmed."""
        for adapter in filter(None, set(adapters)):
            if (variant := self._loaded.get(adapter.name)) and variant.adapter is adapter:
                variant.calls.add(call)
                call.add_done_callback(variant.calls.discard)

    def _why_none(self) -> str | None:
        settings = self._settings
        if isinstance(self._family, FallbackConfig):
            return "the model runs through transformers"
        if settings.tensor_parallel > 1:
            return f"tensor_parallel={settings.tensor_parallel} does not split adapters"
        if settings.kernels == "triton":
            return "kernels='triton' rules out the operations that adapters run on"
        return None

    def _check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise OptionError(f"name={name!r}: should be printable text, and not empty.")
        if name in self._loaded:
            raise OptionError(f"name={name!r} is taken. Unload that adapter, or give another name.")
