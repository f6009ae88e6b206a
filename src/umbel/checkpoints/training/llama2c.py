"""llama2.c's ckpt.pt: Llama under Meta's names, with RoPE on interleaved pairs."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from umbel.checkpoints.families import parse_config
from umbel.checkpoints.families.base import Stored, TokenIds, head_size_of, kv_heads_of
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.rope import plain_rotary
from umbel.checkpoints.files import is_there
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer
from umbel.checkpoints.training.base import TrainingConfig, files_near
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec

# Its training data has BOS between stories and no EOS, so both end a text.
_TOKEN_IDS = TokenIds(bos_token_id=1, eos_token_id=[1, 2])


class Llama2c(TrainingConfig):
    ignored = r"^freqs_(cos|sin|cis)$|\.attention\.mask$"
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("tok_embeddings"),
        "attention_norm": Stored("layers.{}.attention_norm"),
        "query": Stored("layers.{}.attention.wq", interleaved=True),
        "key": Stored("layers.{}.attention.wk", interleaved=True),
        "value": Stored("layers.{}.attention.wv"),
        "attention_out": Stored("layers.{}.attention.wo"),
        "mlp_norm": Stored("layers.{}.ffn_norm"),
        "gate": Stored("layers.{}.feed_forward.w1"),
        "down": Stored("layers.{}.feed_forward.w2"),
        "up": Stored("layers.{}.feed_forward.w3"),
        "final_norm": Stored("norm"),
        "head": Stored("output"),
    }

    vocab_size: Size = 32000
    max_seq_len: Size = 2048
    dim: Size
    hidden_dim: Size
    n_layers: LayerCount = 32
    n_heads: Size = 32
    n_kv_heads: Size | None = None
    norm_eps: Positive = 1e-5

    def architecture(self) -> Architecture:
        size, heads, norm = self.dim, self.n_heads, NormSpec("rms", self.norm_eps)
        head_size, kv_heads = head_size_of(size, heads), kv_heads_of(heads, self.n_kv_heads)
        mixer = Attention(size, heads, kv_heads, head_size, rotary=plain_rotary(10000, head_size))
        layer = Layer(mixer, Dense(size, self.hidden_dim, "silu", gated=True), norm)
        decoder = Stack(size, [layer] * self.n_layers, norm)
        return Architecture("llama2.c", self.vocab_size, self.max_seq_len, decoder, tied=True)


def open_llama2c(path: Path, contents: Contents) -> SavedModel:
    shapes = {bare_name(name): tensor.shape for name, tensor in contents.tensors.items()}
    inner = (shapes.get("layers.0.feed_forward.w1.weight") or [1])[0]
    config = parse_config(Llama2c, contents.fields["model_args"] | {"hidden_dim": inner}, path)
    tokenizer = partial(_tokenizer, path, config.vocab_size)
    return saved_model(path, config, contents.tensors, tokenizer, token_ids=_TOKEN_IDS)


def _tokenizer(path: Path, vocab_size: int) -> TokenizerFiles:
    """The repository has Llama 2's tokenizer.model, whatever a run was trained with."""
    names = f"tok{vocab_size}.model", f"data/tok{vocab_size}.model", "tokenizer.model"
    beside = [path.parent / name for name in names if is_there(path.parent / name)]
    found = [*beside, *(file for name in names for file in files_near(path.parent, name))]
    if not found:
        raise CheckpointError(
            f"There is no {names[2]} or {names[1]} beside {path} or above it. "
            "Name the model's SentencePiece file with the tokenizer option."
        )
    fitting = (text for text in map(read_tokenizer, found) if text.tokenizer.size == vocab_size)
    return next(fitting, None) or read_tokenizer(found[0])
