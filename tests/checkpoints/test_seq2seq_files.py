"""BART and Marian as their files come, and their tokenizers."""

import json

import pytest
import torch
import transformers

import umbel
from tests.support import oracle, tiny
from tests.support.hub_models import IDS, assert_same
from tests.support.refusals import refusal
from tests.support.seq2seq_models import (
    TARGET,
    bart,
    edit_weights,
    marian,
    save,
    write_marian_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")


@pytest.mark.parametrize("config", [bart(), marian()], ids=["bart", "marian"])
def test_a_state_dict_with_every_copy_and_buffer(tmp_path, config):
    model = save(config, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(umbel.load(tmp_path), model)


def test_files_without_the_bias_or_the_sinusoids(tmp_path):
    save(marian(), tmp_path)
    positions = {f"model.{stack}.embed_positions.weight": None for stack in ("encoder", "decoder")}
    edit_weights(tmp_path, final_logits_bias=None, **positions)
    assert_same(umbel.load(tmp_path), oracle.load(tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"normalize_before": True}, "normalize_before"),
        ({"is_encoder_decoder": False}, "is_encoder_decoder"),
        ({"model_type": "marian", "share_encoder_decoder_embeddings": False}, "share_encoder"),
        ({"max_position_embeddings": 98}, "embed_positions.weight has the shape"),
        ({"vocab_size": 350}, "final_logits_bias has the shape"),
    ],
)
def test_configs_that_are_refused(tmp_path, changes, words):
    save(bart(), tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert words in refusal(tmp_path, backend="native")


def test_an_embedding_for_each_stack_is_refused(tmp_path):
    save(bart(tie_word_embeddings=False), tmp_path)
    assert "share one embedding" in refusal(tmp_path, backend="native")


@pytest.mark.parametrize(
    "setting", [{"forced_bos_token_id": 0}, {"force_bos_token_to_be_generated": True}], ids=str
)
def test_an_older_config_forces_the_first_token_unless_there_are_newer_settings(tmp_path, setting):
    save(bart(), tmp_path)
    tiny.edit_json(tmp_path / "config.json", **setting)
    assert umbel.load(tmp_path).generate(IDS).completions[0].tokens[0] != 0
    (tmp_path / "generation_config.json").unlink()
    assert umbel.load(tmp_path).generate(IDS).completions[0].tokens[0] == 0


def test_a_forced_token_with_text_cannot_start_a_constrained_one(tmp_path):
    save(bart(), tmp_path, forced_bos_token_id=70)
    with pytest.raises(umbel.OptionError, match="forced_bos_token_id"):
        umbel.load(tmp_path).generate(IDS, regex="a")


def test_barts_vocabulary_and_merges_as_distilbart_has_them(tmp_path):
    save(bart(vocab_size=tiny.VOCAB + 3), tmp_path)
    tiny.Tokenizer.from_str(tiny.byte_level_tokenizer()).model.save(str(tmp_path))
    added = {"<pad>": tiny.VOCAB, "<unk>": tiny.VOCAB + 1, "<mask>": tiny.VOCAB + 2}
    tiny.edit_json(tmp_path / "vocab.json", **added)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 99}')
    theirs, lm = transformers.AutoTokenizer.from_pretrained(tmp_path), umbel.load(tmp_path)
    for text in tiny.TEXT, "", "a</s> time<mask>":
        assert lm.encode(text) == theirs.encode(text)
    assert lm.encode("a <mask>") == lm.encode("a<mask>")


@pytest.fixture
def translator(tmp_path):
    """transformers' tokenizer for the model in `tmp_path`."""
    save(marian(), tmp_path)
    return write_marian_tokenizer(tmp_path)


@pytest.mark.filterwarnings("ignore:The tokenizer has no token")
@pytest.mark.parametrize("saved_again", [False, True])
def test_marians_two_sentencepiece_files(tmp_path, translator, saved_again):
    if saved_again:
        translator.save_pretrained(tmp_path)
    lm = umbel.load(tmp_path)
    for text in "An umbel is a head.", ">>deu<< Once upon a time", "", "Q  ﬁne</s> a", TARGET:
        assert lm.encode(text) == translator.encode(text)
    targets = translator(text_target=TARGET).input_ids
    assert targets != translator.encode(TARGET)
    assert oracle.all_tokens(lm.score("a time", [TARGET], end=True).completions[0]) == targets
    chosen = lm.generate("a time", choices=[TARGET], max_tokens=98).completions[0]
    assert (chosen.text, oracle.all_tokens(chosen)) == (TARGET, targets)
    free = lm.generate("a time", temperature=1, seed=0, max_tokens=30).completions[0]
    assert free.text == translator.decode(free.tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("target.spm", None, "target.spm is missing"),
        ("target.spm", "", "target.spm is a damaged"),
        ("source.spm", "{}", "source.spm is a damaged"),
        ("vocab.json", '{"a": 0}', "</s> and <unk>"),
        ("vocab.json", '{"</s>": 0, "<unk>": "1"}', "each piece an id"),
        ("tokenizer_config.json", json.dumps({"separate_vocabs": True}), "separate_vocabs"),
        ("added_tokens.json", '{"new": 351}', "added tokens"),
    ],
)
@pytest.mark.usefixtures("translator")
def test_marian_files_that_are_refused(tmp_path, name, contents, words):
    (tmp_path / name).unlink() if contents is None else (tmp_path / name).write_text(contents)
    assert words in refusal(tmp_path, backend="native")
