"""Which tokens start and end a text. Fine-tuning often tells only some of a model's files."""

from pathlib import Path
from typing import NamedTuple

from umbel.checkpoints.families import GENERATION_CONFIG
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import read_fields
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.tokenizer_files import TokenizerFiles


class OutputRules(NamedTuple):
    """What an encoder-decoder's settings demand of every output."""

    first: int | None = None
    last: int | None = None  # of one that reaches its length limit
    banned: tuple[int, ...] = ()


class SpecialIds:
    def __init__(self, saved: SavedModel, vocab_size: int) -> None:
        self._saved, self._vocab_size = saved, vocab_size
        self._given, self._config = saved.token_ids, saved.config

    def own_ends(self) -> tuple[int, ...]:
        return self._known(self._given.eos_token_id, self._config.eos_token_id)

    def ends(self, text: TokenizerFiles) -> tuple[int, ...]:
        """The model's own, and then those that an adapter and the tokenizer name."""
        own, others = self.own_ends(), tuple[int, ...]()
        if folder := self._saved.adapter_folder:
            others += self._known(read_fields(folder / GENERATION_CONFIG, TokenIds).eos_token_id)
        if "eos_token" in text.named_tokens or not own:  # else it is a guess from its spelling
            others += self._known(text.eos_token_id)
        return (*own, *(token for token in dict.fromkeys(others) if token not in own))

    def prompt_start(self, text: TokenizerFiles) -> int | None:
        start_text = self._saved.start_text
        return self._first(
            self._given.bos_token_id,
            self._config.bos_token_id,
            text.tokenizer.token_for(start_text) if start_text else None,
            text.bos_token_id,
            list(text.tokenizer.special_tokens),
        )

    def decoder_start(self) -> int | None:
        given, config = self._given, self._config
        return self._first(given.decoder_start_token_id, config.decoder_start_token_id, 0)

    def output_rules(self) -> OutputRules:
        """From one file alone, since leaving a rule out of it is the way to turn that off."""
        settings = self._given if self._given.model_fields_set else self._config
        words = [word[0] for word in settings.bad_words_ids or () if len(word) == 1]
        return OutputRules(
            first=self._first(settings.forced_bos_token_id),
            last=min(self._known(settings.forced_eos_token_id), default=None),
            banned=tuple(token for token in self._known(words) if token not in self.own_ends()),
        )

    def _known(self, *choices: int | list[int] | None) -> tuple[int, ...]:
        """A config that leaves its family's default ids in place may point past the vocabulary."""
        lists = ([ids] if isinstance(ids, int) else ids or [] for ids in choices)
        known = (tuple(i for i in ids if 0 <= i < self._vocab_size) for ids in lists)
        return next(filter(None, known), ())

    def _first(self, *choices: int | list[int] | None) -> int | None:
        return next(iter(self._known(*choices)), None)


def ends_of_adapter(folder: Path, text: TokenizerFiles, vocab_size: int) -> tuple[int, ...]:
    """`text` has the settings of the adapter's tokenizer."""
    ids = read_fields(folder / GENERATION_CONFIG, TokenIds).eos_token_id
    named = text.eos_token_id if "eos_token" in text.named_tokens else None
    ends = [*(ids if isinstance(ids, list) else [ids]), named]
    return tuple(token for token in ends if token is not None and 0 <= token < vocab_size)
