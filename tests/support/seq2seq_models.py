"""Tiny random encoder-decoders that transformers saves, and Marian's tokenizer."""

import io
import json

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import hub_models, oracle, tiny

TARGET = "Eine Dolde ist ein Stand, dessen Stiele alle aus einem Punkt kommen. Es war einmal."


def bart(kind="bart", **changes):
    sizes = {"d_model": 45, "max_position_embeddings": 99, "vocab_size": tiny.VOCAB}
    sizes |= {"encoder_layers": 2, "encoder_attention_heads": 5, "encoder_ffn_dim": 51}
    sizes |= {"decoder_layers": 3, "decoder_attention_heads": 3, "decoder_ffn_dim": 37}
    ids = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    ids["forced_eos_token_id"] = None
    return transformers.AutoConfig.for_model(kind, **sizes | ids | changes)


def marian(**changes):
    return bart("marian", **{"scale_embedding": True, "activation_function": "swish"} | changes)


def mt5(**changes):
    sizes = {"d_model": 36, "d_kv": 10, "d_ff": 51, "num_layers": 2, "num_heads": 3}
    sizes |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
    return transformers.MT5Config(vocab_size=tiny.VOCAB, **sizes | changes)


def save(config, folder, **generation):
    """The logits' bias is a buffer, which is saved as zeros unless it is stirred too."""
    hub_models.save(config, folder)
    if config.model_type != "mt5":
        edit_weights(folder, final_logits_bias=torch.randn(1, config.vocab_size))
    else:  # T5 leaves the scale of its scores to these, and without it float32 is 3e-4 off
        weights = load_file(folder / "model.safetensors")
        edit_weights(folder, **{k: v / config.d_kv**0.5 for k, v in weights.items() if ".q." in k})
    tiny.edit_json(folder / "generation_config.json", **generation)
    return oracle.load(folder)


def edit_weights(folder, **changes):
    """None takes a tensor out."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def write_marian_tokenizer(folder):
    """As OPUS-MT's. The vocabulary's ids are those of neither SentencePiece model."""
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink(missing_ok=True)
    pieces = {">>deu<<"}
    for name, text in ("source", tiny.TEXT), ("target", TARGET):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text.split(". ")),
            model_writer=model,
            vocab_size=70,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        (folder / f"{name}.spm").write_bytes(model.getvalue())
        splitter = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        pieces |= set(splitter.id_to_piece(list(range(3, len(splitter)))))
    pieces = ["<unk>", "</s>", "<pad>", *sorted(pieces)]
    pieces += [f"▁w{number}" for number in range(tiny.VOCAB - len(pieces))]
    (folder / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return transformers.MarianTokenizer(*files)
