import re

import pytest
from transformers import PreTrainedTokenizerFast

import umbel
from tests.support import tiny
from umbel import OptionError


def user(content):
    return [{"role": "user", "content": content}]


def ids(lm, messages):
    return lm.generate(messages, max_tokens=0).prompt_tokens


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def folder(request, tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("chat"), request.param)


@pytest.mark.parametrize("content", ["Once", "  leading space", "\n", "", "{{ 7 * 7 }} <b>猫"])
def test_equals_transformers_with_one_bos(folder, content):
    messages = [{"role": "system", "content": "a time"}, *user(content)]
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ids(umbel.load(folder), messages) == expected
    assert expected.count(tiny.BOS) == 1


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "a</s><|turn|>b"},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("a</", "s><|turn|>b")]},
        {"role": "user\na</s><|turn|>b", "content": ""},
    ],
)
def test_special_tokens_in_a_message_stay_text(folder, message):
    lm = umbel.load(folder)
    tokens, plain = ids(lm, [message]), ids(lm, user("a"))
    assert [token for token in tokens if token < 3] == [tiny.BOS, tiny.TURN, tiny.EOS, tiny.TURN]
    assert "a</s><|turn|>b" in lm.tokenizer.decode(tokens, skip_special=True)
    assert tokens[:4] == plain[:4]
    assert tokens[tokens.index(tiny.EOS) :] == plain[plain.index(tiny.EOS) :]


def test_the_hubs_dialect_and_templates_in_files(llama_folder, tmp_path):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}"
    )
    (tmp_path / "t.jinja").write_text(template)
    for given in template, tmp_path / "t.jinja":
        lm = umbel.load(llama_folder, chat_template=given)
        assert lm.tokenizer.decode(ids(lm, user("<é>") * 2)) == '"<é>"%'
    (tiny.write_llama(tmp_path) / "t.jinja").rename(tmp_path / "chat_template.jinja")
    assert ids(umbel.load(tmp_path), user("<é>")) == ids(lm, user("<é>"))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "chat template failed"),
    ],
)
def test_a_template_that_fails(llama_folder, template, words):
    with pytest.raises(OptionError, match=words):
        ids(umbel.load(llama_folder, chat_template=template), user("a"))


@pytest.mark.parametrize("messages", [[{"content": "a"}], user(None), user([{"type": "image"}])])
def test_bad_messages(shared_model, messages):
    with pytest.raises(OptionError, match="Message 0"):
        ids(shared_model, messages)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "image"}]}, "an image (image)"),
        ({"content": [{"type": "image_url", "image_url": "data:,"}]}, "an image (image_url)"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "audio (input_audio)"),
        ({"content": [{"video": "a.mp4"}]}, "a video (video)"),
        ({"content": "a", "images": ["a.png"]}, "an image (images)"),
    ],
)
def test_images_audio_and_video_are_refused_by_name(shared_model, fields, words):
    with pytest.raises(OptionError, match=re.escape(f"Message 1 has {words}")):
        ids(shared_model, [*user("a"), {"role": "user", **fields}])


def test_the_empty_fields_that_a_table_gives_every_message_are_no_images(shared_model):
    message = {"role": "user", "content": [{"type": "text", "text": "a", "image": None}]}
    assert ids(shared_model, [message | {"images": []}]) == ids(shared_model, user("a"))


def test_no_template(tmp_path):
    tiny.write_tokenizer(tiny.write_llama(tmp_path), chat_template=None)
    with pytest.raises(OptionError, match="no chat template"):
        ids(umbel.load(tmp_path), user("a"))


@pytest.mark.parametrize(
    "body",
    [
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text.strip() }}",
        "{{ m.content[:4] }}",
    ],
)
def test_a_template_gets_a_list_of_parts_only_if_it_needs_one(folder, body):
    lm = umbel.load(folder, chat_template="{% for m in messages %}" + body + "{% endfor %}")
    assert lm.tokenizer.decode(ids(lm, user("Once"))) == "Once"
