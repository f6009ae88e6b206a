"""Tokenizers and end tokens as fine-tuning leaves them."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, normalizers, processors

import umbel
from tests.support import tiny
from tests.support.refusals import refusal
from tests.support.trained import sentencepiece_model
from tests.text.test_chat import user
from umbel import OptionError


def edited(folder, change, base=tiny.byte_level_tokenizer):
    """A model whose tokenizer `change` has changed."""
    tokenizer = Tokenizer.from_str(base())
    change(tokenizer)
    return tiny.write_llama(folder, tokenizer.to_str)


def framing(template):
    specials = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    processor = processors.TemplateProcessing(template, special_tokens=specials)
    return lambda tokenizer: setattr(tokenizer, "post_processor", processor)


@pytest.mark.parametrize(("closed", "plain"), [("$A </s>", "$A"), ("<s> $A </s>", "<s> $A")])
def test_add_eos_token_does_not_end_a_prompt(tmp_path, closed, plain):
    lm = umbel.load(edited(tmp_path / "closed", framing(closed)))
    right = umbel.load(edited(tmp_path / "plain", framing(plain)))
    for prompt in "Once upon a", "", "<s>a", "a</s>":
        assert lm.encode(prompt) == right.encode(prompt)
    assert lm.encode("a</s>")[-1] == tiny.EOS
    ours, theirs = (model.score("Once", [" upon", " a"]).completions for model in (lm, right))
    assert ours == theirs


def test_nor_does_a_sentencepiece_file_that_is_named_as_t5s(tmp_path, llama_folder):
    (tmp_path / "spiece.model").write_bytes(sentencepiece_model("unigram"))
    (tmp_path / "tokenizer_config.json").write_text('{"extra_ids": 200}')
    assert tiny.EOS not in umbel.load(llama_folder, tokenizer=tmp_path).encode("a time")


def ending(lm, token):
    return lm.generate("a", logit_bias={token: 99}, max_tokens=2).completions[0].end_token


def test_the_tokenizers_end_token_ends_a_text_too(tmp_path):
    tiny.edit_json(tiny.write_llama(tmp_path) / "config.json", eos_token_id=0)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    lm = umbel.load(tmp_path)
    assert lm.eos_token_ids == [ending(lm, 0), ending(lm, tiny.EOS)] == [0, tiny.EOS]
    (tmp_path / "tokenizer_config.json").unlink()  # its spelling alone does not make it one
    assert umbel.load(tmp_path).eos_token_ids == [0]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<|turn|>"}},
        {"special_tokens_map.json": {"eos_token": {"content": "<|turn|>"}}},
        {"generation_config.json": {"eos_token_id": [tiny.TURN, tiny.EOS]}},
    ],
    ids=lambda files: next(iter(files)),
)
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_an_adapters_end_token_and_template(tmp_path, llama_folder, files, has_tokenizer):
    for name, contents in (files | {"adapter_config.json": {"r": 1}}).items():
        (tmp_path / name).write_text(json.dumps(contents))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<|turn|>")
    if has_tokenizer:
        (tmp_path / "tokenizer.json").write_text(tiny.byte_level_tokenizer(), encoding="utf-8")
    stem = "base_model.model.model.layers.0.mlp.up_proj.lora_"
    lora = {f"{stem}A.weight": np.ones((1, 42)), f"{stem}B.weight": np.zeros((75, 1))}
    save_file({k: v.astype("f") for k, v in lora.items()}, tmp_path / "adapter_model.safetensors")
    lm = umbel.load(llama_folder, adapter=tmp_path)
    assert lm.eos_token_ids == [tiny.EOS, ending(lm, tiny.TURN)] == [tiny.EOS, tiny.TURN]
    assert lm.encode(user("a")) == lm.encode("a<|turn|>")


@pytest.mark.parametrize("special", [True, False])
def test_added_tokens_beyond_the_model_harm_only_a_text_that_has_one(
    tmp_path, shared_model, special
):
    added = [AddedToken(text, special=special) for text in ("<pad>", "<mask>")]
    lm = umbel.load(edited(tmp_path, lambda tokenizer: tokenizer.add_tokens(added)))
    for options in {"n": 9, "temperature": 9.0, "seed": 0}, {"regex": "<pad>[a-z]"}:
        ours, theirs = (m.generate("a", max_tokens=9, **options) for m in (lm, shared_model))
        assert [c.text for c in ours.completions] == [c.text for c in theirs.completions]
    for call in lambda: lm.generate("a <mask>"), lambda: lm.score("a", ["<mask>"]):
        with pytest.raises(OptionError, match=f"'<mask>', .* id {tiny.VOCAB + 1}"):
            call()
    with pytest.raises(OptionError, match="eos_token_id"):
        lm.generate("a", eos_token_id=tiny.VOCAB)


def test_ordinary_tokens_beyond_the_model_are_still_refused(tmp_path):
    assert "was trained with" in refusal(tiny.write_llama(tmp_path, vocab=tiny.VOCAB - 1))


def as_llama_2s(**flags):
    """Its normaliser puts the space before a text, and special tokens have these `flags`."""

    def change(tokenizer):
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
        tokenizer.add_special_tokens([AddedToken(text, **flags) for text in tiny.SPECIALS])

    return change


@pytest.mark.parametrize("gap", ["", " "])
def test_normalized_special_tokens(tmp_path, gap):
    folder = edited(tmp_path, as_llama_2s(normalized=True), tiny.sentencepiece_tokenizer)
    template = "{% for m in messages %}<s>{{ m.content }}" + gap + "</s>{% endfor %}"
    lm = umbel.load(folder, chat_template=template)
    once, upon = (lm.tokenizer.encode_fragment(word) for word in ("Once", "upon"))
    expected = [tiny.BOS, *once, tiny.EOS, tiny.BOS, *upon, tiny.EOS]
    assert lm.encode(user("Once") + user("upon")) == expected
    assert lm.encode(f"<s>Once{gap}</s><s>upon{gap}</s>") == expected
    typed = lm.encode(user("a </s>"))
    assert (typed.count(tiny.EOS), lm.tokenizer.decode(typed)) == (1, "<s>a </s></s>")


@pytest.mark.filterwarnings("error::umbel.UmbelWarning")
def test_special_tokens_that_strip_the_white_space_after_them(tmp_path):
    change = as_llama_2s(rstrip=True, normalized=False)
    folder = edited(tmp_path, change, tiny.sentencepiece_tokenizer)
    template = "{% for m in messages %}<|turn|>\n{{ m.content }}</s>\n{% endfor %}<|turn|>\n"
    lm, theirs = (
        umbel.load(folder, chat_template=template),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    expected = theirs.encode("<|turn|>\nOnce</s>\n<|turn|>\n", add_special_tokens=False).ids
    assert lm.encode(user("Once")) == expected
    word = theirs.token_to_id("▁a")
    reply = lm.generate(user("Once"), logit_bias={word: 99}, max_tokens=2)
    assert reply.text == "a a"
    chosen = lm.generate(user("Once"), choices=["a"]).completions[0]
    scored = lm.score(user("Once"), ["a"]).completions[0]
    assert (chosen.text, chosen.tokens, scored.tokens) == ("a", [word], [word])


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Of characters, as nanoGPT's."""
    folder = tiny.write_llama(tmp_path_factory.mktemp("endless"), vocab=95)
    tiny.edit_json(folder / "config.json", eos_token_id=None)
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": list(map(chr, range(32, 127)))}))
    with umbel.load(folder, tokenizer=folder / "meta.pkl") as lm:
        assert not lm.eos_token_ids
        yield lm


@pytest.mark.parametrize(
    ("constraint", "texts"),
    [
        ({"choices": ["yes", "no"]}, {"yes", "no"}),
        ({"choices": [""]}, {""}),
        ({"regex": "aaaaaaa[bc]"}, {"aaaaaaab", "aaaaaaac"}),
        ({"json_schema": {"enum": [[1]]}}, {"[1]"}),
    ],
)
@pytest.mark.parametrize(
    "method",
    [{"speculate": 4}, {"n": 4, "temperature": 1.0}, {"width": 2}, {"width": 2, "top_p": 0.9}],
    ids=str,
)
def test_with_no_end_token_a_constraint_stops_at_a_whole_match(endless, constraint, texts, method):
    for each in endless.generate("aaaaaaab", max_tokens=50, **constraint, **method).completions:
        assert each.text.replace(" ", "") in texts
        assert (each.finish_reason, each.end_token) == ("stop", None)


def test_with_no_end_token_a_match_that_can_grow_does(endless):
    with pytest.warns(umbel.UmbelWarning, match="'no', which starts another"):
        assert endless.generate("a", choices=["no", "none"]).text == "none"
    (digits,) = endless.generate("a", regex="[0-9]+", max_tokens=5).completions
    assert (digits.text.isdigit(), digits.finish_reason) == (True, "length")


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["model"].update(continuing_subword_prefix="##"),
        lambda state: state["post_processor"].update(special_tokens={}),
        lambda state: state["post_processor"].update(single=[]),
        lambda state: state.update(normalizer={"type": "Precompiled", "precompiled_charsmap": ""}),
        lambda state: state["decoder"]["decoders"][-1].update(stop=1),
    ],
    ids=["merges", "template's token", "template's text", "normaliser", "decoder"],
)
def test_a_damaged_tokenizer_is_one_line_and_no_panic(tmp_path, capfd, damage):
    damage(state := json.loads(tiny.sentencepiece_tokenizer()))
    message = refusal(tiny.write_llama(tmp_path, lambda: json.dumps(state)))
    assert "Repair" in message
    assert not any(word in message for word in ("unwrap", "Err(", "panic"))
    assert capfd.readouterr().err == ""
