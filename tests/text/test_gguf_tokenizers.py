"""Tokenizers from a GGUF file's metadata, against the libraries that the models' makers use."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import regex
import sentencepiece
import tokenizers
from tiktoken_ext import openai_public

import umbel
from tests.support import gguf_files, tiny
from tests.support.gguf_tokenizers import any_texts, write
from tests.support.refusals import refusal
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.checkpoints.gguf.splitting import RULES
from umbel.checkpoints.gguf.tokenizer import read_tokenizer
from umbel.checkpoints.gguf.vocabulary import token_ids
from umbel.checkpoints.named_tokenizers import open_tokenizer
from umbel.options import LoadOptions

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PLAIN = {key.rpartition(".")[2]: value for key, value in gguf_files.vocabulary().items()}
TEXTS = [tiny.TEXT, "", " ", "  two  spaces ", *any_texts(300)]


def opened(folder, **keys):
    return open_tokenizer(str(write(folder / "model.gguf", **keys))).tokenizer


def with_added(*added, base=PLAIN):
    """Each is a text and its type."""
    texts, types = zip(*added, strict=True)
    keys = {"tokens": [*base["tokens"], *texts], "token_type": [*base["token_type"], *types]}
    return keys | ({"scores": base["scores"] + [0.0] * len(texts)} if "scores" in base else {})


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model that was trained as Llama 2's was, and the keys for it."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.TEXT]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(own.get_piece_size())
    return own, {
        **dict.fromkeys(("merges", "bos_token_id", "eos_token_id")),
        "model": "llama",
        "tokens": list(map(own.id_to_piece, ids)),
        "scores": list(map(own.get_score, ids)),
        "token_type": [
            UNKNOWN,
            CONTROL,
            CONTROL,
            *(BYTE if own.is_byte(i) else NORMAL for i in ids[3:]),
        ],
    }


@pytest.fixture(params=["gpt2", "llama", "gemma4"])
def keys(request, pieces):
    if request.param == "gpt2":
        return {key: PLAIN[key] for key in ("tokens", "token_type")}
    if request.param == "llama":
        return pieces[1]
    model = json.loads(tiny.sentencepiece_tokenizer())["model"]
    types = [CONTROL] * 3 + [BYTE] * 256 + [NORMAL] * (len(model["vocab"]) - 259)
    merges = list(map(" ".join, model["merges"]))
    return {
        "model": "gemma4",
        "tokens": list(model["vocab"]),
        "merges": merges,
        "token_type": types,
    }


def test_byte_level_bpe_gives_the_ids_of_its_tokenizer_json(tmp_path):
    own, ours = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer()), opened(tmp_path)
    for text in *TEXTS, "a<|turn|> b</s>":
        assert ours.encode(text) == own.encode(text).ids


def test_sentencepiece_gives_the_ids_of_its_model(tmp_path, pieces):
    own, ours = pieces[0], opened(tmp_path, **pieces[1])
    for text in TEXTS:
        assert ours.encode(text) == own.encode(text, add_bos=True)
    assert ours.encode("<s>an</s>the") == [1, *own.encode("an"), 2, *own.encode("the")]
    bare = opened(tmp_path, **pieces[1], add_space_prefix=False, add_bos_token=False)
    assert (bare.encode(" an umbel"), bare.adds_leading_space) == (own.encode("an umbel"), False)


def test_phi_3s_marks_take_the_white_space_after_them(tmp_path, pieces):
    own, keys = pieces[0], pieces[1] | with_added(("<|user|>", CONTROL), base=pieces[1])
    for architecture, rest in ("phi3", "an"), ("llama", "\n an"):
        ours = opened(tmp_path, architecture=architecture, **keys)
        assert ours.encode("<|user|>\n an") == [1, 380, *own.encode(rest)]


@pytest.mark.parametrize(("name", "encoding"), [("gpt-2", "r50k_base"), ("gpt-4o", "o200k_base")])
def test_rules_split_as_openais_patterns(monkeypatch, name, encoding):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    pattern = getattr(openai_public, encoding)()["pat_str"]
    [ours] = RULES[name].patterns
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(ours), "isolated").pre_tokenize_str
    for text in "aЖb", *TEXTS:
        assert [word for word, _ in split(text)] == regex.findall(pattern, text)


def test_a_rule_may_take_whole_words_and_add_bos(tmp_path):
    added, word = with_added(("zq", NORMAL)), [tiny.VOCAB]
    assert opened(tmp_path, pre="llama-bpe", **added).encode("zq") == [tiny.BOS, *word]
    assert opened(tmp_path, pre="llama-bpe", add_bos_token=False, **added).encode("zq") == word
    assert len(opened(tmp_path, pre="dbrx", **added).encode("zq")) == 2
    assert opened(tmp_path, add_bos_token=True).encode("<s>") == [tiny.BOS]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
@pytest.mark.parametrize("adds", [True, False])
def test_a_chat_starts_with_one_bos_if_the_file_or_its_template_asks(tmp_path, keys, start, adds):
    general = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    path = write(tmp_path / "model.gguf", general, add_bos_token=adds, **keys)
    checkpoint = open_checkpoint(str(path), LoadOptions())
    chat = checkpoint.chat_template
    ids = chat.encode(chat.render([{"role": "user", "content": "a"}]))
    bos = [checkpoint.bos_token_id] if adds or start or keys.get("model") == "gemma4" else []
    assert ids == bos + checkpoint.tokenizer.encode_marked(["a"])


def test_a_file_may_ask_for_nfc(tmp_path):
    composing = opened(tmp_path, general={"tokenizer.ggml.normalizer.nfc": True})
    assert (
        composing.encode("e\u0301") == composing.encode("é") != opened(tmp_path).encode("e\u0301")
    )


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_file_that_names_no_rule(tmp_path, pre):
    added = with_added(("'s", NORMAL)) | {"merges": [*PLAIN["merges"], "' s"], "pre": pre}
    for architecture in "gptneox", "qwen3vl":
        assert opened(tmp_path, architecture=architecture, **added).encode("'s") == [tiny.VOCAB]
    with pytest.warns(umbel.UmbelWarning, match="how its tokenizer splits"):
        assert len(opened(tmp_path, **added).encode("'s")) == 2


def test_decoding_gives_the_text_back(tmp_path, keys):
    ours = opened(tmp_path, **keys)
    for text in (text.replace("▁", "") for text in TEXTS):
        assert ours.decode(ours.encode(text), skip_special=True) == text


def test_types_of_token(tmp_path, keys):
    first = len(keys["tokens"])
    added = {"<|x|>": CONTROL, "<think>": USER_DEFINED, "<|call>": USER_DEFINED, "gone": UNUSED}
    added |= {f"[PAD{first + 4}]": USER_DEFINED, "<unused0>": CONTROL, "": NORMAL}
    ours = opened(tmp_path, **keys | with_added(*added.items(), ("zz", NORMAL), base=keys))
    assert [i - first for i in ours.special_tokens if i >= first] == [0, 2]
    assert sorted(i - first for i in ours.missing_ids()) == [3, 4, 6]
    for parse_special, found in (True, [0, 1, 2, 5]), (False, [1, 5]):
        ids = ours.encode("".join(added), parse_special=parse_special)
        assert [i - first for i in ids if i >= first] == found


def test_chats_constraints_and_streams(tmp_path, keys):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    path = write(tmp_path / "model.gguf", {"tokenizer.chat_template": template}, **keys)
    with umbel.load(path) as lm:
        specials = lm.tokenizer.special_tokens
        result = lm.generate([{"role": "user", "content": "a</s><s>b"}], max_tokens=1)
        assert [specials[i] for i in result.prompt_tokens if i in specials] == ["<s>", "</s>"]
        assert lm.generate("a", regex=" 猫 an{2}", max_tokens=20).text == " 猫 ann"
        options = {"max_tokens": 30, "temperature": 3, "seed": 1, "ignore_eos": True}
        streamed = "".join(event.text for event in lm.stream("a", **options))
        assert streamed == lm.generate("a", **options).text


@pytest.mark.parametrize(
    ("added", "ids", "expected"),
    [
        (["<|end|>", "<|eom_id|>", "<|start|>", "<reponame>"], {}, [0, 1, 3]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot_token_id": 0}, [1, 2]),
        (["<a>", "<b>", "<c>", "<d>"], {"eot_token_id": 3, "eom_token_id": 1}, [3, 1]),
        (["<a>", "<b>", "<c>"], {"eos_token_ids": [2, 0, 9]}, [2, 0]),
    ],
)
def test_end_tokens(tmp_path, added, ids, expected):
    ids = {key: np.add(value, tiny.VOCAB).tolist() for key, value in ids.items()}
    path = write(tmp_path / "m.gguf", **with_added(*((text, NORMAL) for text in added)), **ids)
    with umbel.load(path) as lm:
        assert list(lm.eos_token_ids) == [tiny.EOS, *(tiny.VOCAB + i for i in expected)]
        assert set(lm.eos_token_ids) <= lm.tokenizer.special_tokens.keys()


@pytest.mark.parametrize(("kind", "ends"), [(NORMAL, [0]), (USER_DEFINED, [0]), (CONTROL, [0, 1])])
def test_a_closing_tag_of_html_ends_nothing(kind, ends):
    keys = {"tokens": ["<eos>", "</s>"], "token_type": np.array([CONTROL, kind])}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert token_ids(metadata, Path()).eos_token_id == ends


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "rwkv"}, "'rwkv'"),
        ({"pre": "novel"}, "'novel'"),
        ({"model": None}, "no tokenizer"),
    ],
)
def test_an_unknown_tokenizer_has_a_way_out(tmp_path, llama_folder, changes, words):
    path = write(tmp_path / "model.gguf", eot_token_id=tiny.TURN, **changes)
    assert words in refusal(path)
    assert "tokenizer=" in refusal(path)
    with umbel.load(path, tokenizer=str(llama_folder)) as lm:
        assert list(lm.eos_token_ids) == [tiny.EOS, tiny.TURN]


def test_a_gguf_file_as_another_models_tokenizer(tmp_path, llama_folder, shared_model):
    messages = [{"role": "user", "content": tiny.TEXT}]
    with umbel.load(llama_folder, tokenizer=str(write(tmp_path / "model.gguf"))) as lm:
        ours, own = (model.generate(messages, max_tokens=9) for model in (lm, shared_model))
        assert (ours.prompt_tokens, ours.text) == (own.prompt_tokens, own.text)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens has"),
        ({"token_type": [1.0]}, "should be an array of integers"),
        ({"token_type": [1, 1]}, "token_type has 2 of 351"),
        ({"scores": ["a"]}, "should be an array of numbers"),
        ({"eos_token_id": 351}, "eos_token_id is 351, but there are 351"),
        ({"add_bos_token": "yes"}, "add_bos_token has 'yes'"),
        ({"add_bos_token": True, "bos_token_id": None}, "no bos_token_id"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"merges": ["a b c"]}, "the merge 'a b c'"),
        ({"merges": ["a b c", "n"]}, "the merge 'a b c'"),
        ({"merges": ["z q"]}, "the merge 'z q'"),
        ({"tokens": ["a", "b"], "merges": ["a b"]}, "the merge 'a b'"),  # the library panics
        (with_added(("a", NORMAL)), "the token 'a' 2 times"),
        ({"model": "llama", **with_added(("<0xZZ>", BYTE))}, "SentencePiece refuses"),
    ],
)
def test_damage_is_named(tmp_path, capfd, changes, words):
    with pytest.raises(umbel.CheckpointError, match=regex.escape(words)):
        opened(tmp_path, **changes)
    assert capfd.readouterr().err == ""


def test_any_value_under_any_key_gives_a_tokenizer_or_a_clear_error(keys):
    own = {f"tokenizer.ggml.{k}": v for k, v in (PLAIN | keys).items() if v is not None}
    own = {k: np.array(v) if k.endswith(("type", "scores")) else v for k, v in own.items()}
    size = len(keys["tokens"])
    values = [-1, 0, 2**40, 1.5, True, "", "llama", [], ["a"], [""] * size, np.zeros(0, "i4")]
    values += [np.full(size, np.nan), np.arange(size) % 9 - 1, np.full(size, 2**63, "u8")]
    values += [np.full(size, kind, "i1") for kind in (UNKNOWN, USER_DEFINED, UNUSED, BYTE)]
    more = "scores", "unknown_token_id", "padding_token_id", "eos_token_ids", "add_eos_token"
    refusals = 0
    for key in {*own, *(f"tokenizer.ggml.{key}" for key in more)}:
        for value in values if key != "tokenizer.ggml.pre" else ():
            try:
                ours = read_tokenizer(own | {key: value}, Path()).tokenizer
            except umbel.CheckpointError:
                refusals += 1
            else:
                assert isinstance(ours.decode(ours.encode("an 猫<s>")), str)
    assert refusals > 100
