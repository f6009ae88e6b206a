"""What a family must say."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from umbel.checkpoints.files import Fields
from umbel.model.architecture import Architecture
from umbel.model.weights import Tensor


class Stored(NamedTuple):
    """Where and how a file keeps a tensor. Roles with one name are stacked: query, key, value."""

    name: str
    transposed: bool = False  # as (inputs, outputs)
    per_head: bool = False  # stacked within each head
    interleaved: bool = False  # RoPE turns neighbouring rows of a head together
    plus_one: bool = False  # a gain that is kept as its difference from 1
    bare: bool = False  # its name has no .weight


class Conventions(NamedTuple):
    """How the model's own code prompts it."""

    slides: bool = False  # past the context's edge
    parse_special: bool = True
    any_length: bool = False  # the context's length is a habit, and no limit
    frame: tuple[str, str] | None = None  # what stands before and after a text prompt
    chat_stop: tuple[str, ...] = ()  # text that closes a reply to messages

    def framed(self, prompt: str) -> str:
        if self.frame is None or prompt.startswith(self.frame[0].partition(">")[0]):
            return prompt
        return prompt.join(self.frame)


class TokenIds(Fields):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    bad_words_ids: list[list[int]] | None = None


class Family(TokenIds):
    """A model's config. Defaults are those of its own code, which leaves them out of some files.

    A field that would change the arithmetic and is not implemented has a `Literal` type. A
    name outside it sends the model to transformers, and any other value is refused.
    """

    prefix: ClassVar[str | tuple[str, ...]] = ""  # on the body's tensors, in some files
    ignored: ClassVar[str] = "(?!)"  # a pattern for saved buffers that are not weights
    places: ClassVar[Mapping[str, Stored]]  # by role; {} is the layer, and .weight is left off
    copies: ClassVar[Mapping[str, str]] = {}  # names under which some files repeat a tensor
    conventions: ClassVar[Conventions] = Conventions()

    quantization_config: Any = None  # checkpoints/quantisation reads it

    @abstractmethod
    def architecture(self) -> Architecture:
        """Raises ValueError if the fields do not fit together."""

    def ignores(self, name: str) -> bool:
        """Of a tensor in a model's file or an adapter's, without its prefix."""
        return bool(re.search(self.ignored, name))

    def rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The file's tensors as `places` expects them, where a `Stored` cannot say how.

        Raises ValueError if a tensor has the wrong shape. It runs after an adapter is merged. For
        LoRA on experts it also runs before, and on the adapter's changes.
        """
        return tensors

    def place_of(self, name: str) -> Stored:
        """For a name of `Architecture.parameters`."""
        leaf = "bias" if name.endswith(".bias") else "weight"
        place = self.places[re.sub(r"\d+\.|\.bias$", "", name)]
        stem = place.name.format(*re.findall(r"\d+", name))
        if place.bare:
            return place._replace(name=stem)
        return place._replace(
            name=stem + leaf if stem.endswith("_") else f"{stem}.{leaf}",
            transposed=place.transposed and leaf == "weight",
        )


def head_size_of(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"the number of heads, {heads}, does not divide the width, {width}")
    return width // heads


def kv_heads_of(heads: int, kv_heads: int | None) -> int:
    if heads % (kv_heads or 1):
        raise ValueError(f"the number of KV heads, {kv_heads}, does not divide the {heads} heads")
    return kv_heads or heads
