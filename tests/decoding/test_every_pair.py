"""Every option with every method: it takes effect, or is refused with both names."""

import numpy as np
import pytest

import umbel
from tests.support import tiny
from tests.support.replying import QUESTION, TEMPLATE, TOOLS
from tests.support.spy import Spy
from umbel.options import Options

PROMPT = "Once upon a time</s> there was"
DECODING = {"max_tokens": 24, "seed": 0, "eos_token_id": list(range(100, 130))}
METHODS = {
    "greedy": ("generate", DECODING),
    "sample": ("generate", DECODING | {"n": 3, "temperature": 1.0}),
    "beam": ("beam_search", DECODING | {"width": 4, "n": 3}),
    "diverse": ("beam_search", DECODING | {"width": 4, "n": 3, "groups": 2, "diversity": 0.5}),
    "stochastic": ("beam_search", DECODING | {"width": 4, "n": 3, "temperature": 1.0}),
    "score": ("score", {}),
    "perplexity": ("perplexity", {}),
    "prefill": ("prefill", {}),
}
GENERATE, BEAMS = {"greedy", "sample"}, {"beam", "diverse", "stochastic"}
DECODERS = GENERATE | BEAMS
SAMPLERS = DECODERS - {"diverse"}  # a filter makes greedy decoding and plain beams sample
READERS = DECODERS | {"score", "prefill"}  # of a conversation
CHAT = {"prompt": QUESTION}
BEGUN = {"prompt": [*QUESTION, {"role": "assistant", "content": "So"}]}
# Long enough for a call, after which the model would rather begin another than end.
CALLING = CHAT | {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 75}
CALLING |= {"eos_token_id": 1, "logit_bias": {1: -30}}
CALLING["bad_words"] = ["\t", "\r", "\n", " ", "<th"]  # which would take all its tokens
LOOPING = {"logit_bias": {70: 9}}  # "d"
DRY = LOOPING | {"dry_multiplier": 1.0}

# name: (value, the methods that take it, what else it needs in order to show)
TABLE = {
    "adapter": ("tuned", set(METHODS), {}),
    "max_tokens": (1, DECODERS, {}),
    "n": (2, DECODERS, {}),
    "temperature": (3.0, SAMPLERS, {}),
    "top_k": (3, SAMPLERS, {}),
    "top_fraction": (0.01, SAMPLERS, {}),
    "top_p": (0.6, SAMPLERS, {}),
    "min_p": (0.2, SAMPLERS, {}),
    "typical_p": (0.3, SAMPLERS, {}),
    "top_n_sigma": (0.5, SAMPLERS, {}),
    "entmax": (1.5, SAMPLERS, {}),
    "model_defaults": (True, DECODERS, {}),
    "seed": (1, DECODERS, {}),
    "repetition_penalty": (0.1, DECODERS, {}),
    "presence_penalty": (-9.0, DECODERS, {}),
    "frequency_penalty": (-9.0, DECODERS, {}),
    "dry_multiplier": (20.0, DECODERS, LOOPING),
    "dry_base": (1.0, DECODERS, DRY),
    "dry_allowed_length": (30, DECODERS, DRY),
    "dry_penalty_last_n": (2, DECODERS, DRY),
    "dry_sequence_breakers": (["d"], DECODERS, DRY),
    "no_repeat_ngram": (1, DECODERS, LOOPING),
    "bad_words": (["dd"], DECODERS, LOOPING),
    "logit_bias": ({70: 9}, DECODERS, {}),
    "processors": ([lambda _, logits: np.roll(logits, 1)], DECODERS, {}),
    "json_schema": ({"type": "boolean"}, DECODERS, {}),
    "regex": ("[a-z]{3}", DECODERS, {}),
    "choices": (["a", "b"], DECODERS, {}),
    "grammar": ('start: "a" | "b"', DECODERS, {}),
    "tools": (TOOLS, READERS, CHAT),
    "tool_choice": ("required", DECODERS, CHAT | {"tools": TOOLS}),
    "parallel_tool_calls": (False, DECODERS, CALLING),
    "reasoning_effort": ("none", READERS, CHAT),
    "max_reasoning_tokens": (0, DECODERS, CHAT | {"reasoning_effort": "low"}),
    "chat_template_kwargs": ({"enable_thinking": True}, READERS, CHAT),
    "continue_final_message": (True, READERS, BEGUN),
    "stop": ("d", DECODERS, {"logit_bias": {70: 9}}),
    "eos_token_id": (list(range(200, 300)), DECODERS | {"score"}, {"end": True}),
    "min_tokens": (23, DECODERS, {"logit_bias": {100: 9}}),
    "never_end": (True, DECODERS, {"logit_bias": {100: 9}}),
    "ignore_eos": (True, DECODERS, {"logit_bias": {100: 9}}),
    "bos_token_id": (9, DECODERS | {"score", "prefill"}, {"prompt": ""}),
    "parse_special": (False, set(METHODS), {}),
    "token_healing": (True, DECODERS, {"prompt": "Once upon a "}),
    "skip_special_tokens": (False, DECODERS, {"logit_bias": {tiny.TURN: 9}}),
    "top_logprobs": (2, DECODERS | {"score"}, {}),
    "logprobs_mode": ("processed", DECODERS, LOOPING),
    "prompt_logprobs": (True, DECODERS | {"score"}, {}),
    "context_length": (4, DECODERS | {"score", "perplexity"}, {}),
    "overflow": ("stop", DECODERS | {"score"}, {"context_length": 4}),
    "context_stride": (3, DECODERS | {"score"}, {"context_length": 4}),
    "use_cache": (False, DECODERS | {"score"}, {}),
    "width": (8, DECODERS, {}),
    "length_penalty": (0.0, BEAMS, {}),
    "early_stopping": (True, {"beam", "diverse"}, {"length_penalty": 2.0, "logit_bias": {100: 4}}),
    "groups": (4, {"beam", "diverse"}, {}),
    "diversity": (9.0, {"beam", "diverse"}, {}),
    "end": (True, {"score"}, {}),
    "stride": (1, {"perplexity"}, {"context_length": 4}),
}
# Plain beams take these two together, and stochastic ones are exact whatever the width above n.
SPECIAL = {("groups", "beam"), ("diversity", "beam"), ("width", "stochastic")}


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    folder = tiny.write_llama(tmp_path_factory.mktemp("pairs"))
    (folder / "generation_config.json").write_text('{"repetition_penalty": 0.1}')
    tiny.write_lora(folder / "tuned")
    return folder


def test_the_table_is_whole():
    assert {*TABLE, "speculate"} == set(Options.model_fields)  # which never changes the output


def outcome(folder, name, options):
    """The result and, since use_cache changes nothing else, the work that it took."""
    options = dict(options)
    arguments = [options.pop("prompt", PROMPT), *[[" a small engine"]] * (name == "score")]
    lora = {"tuned": folder / "tuned"} if "adapter" in options else None
    with umbel.load(folder, threads=1, chat_template=TEMPLATE, lora=lora) as lm:
        spy = Spy(lm)
        result = getattr(lm, name)(*arguments, **options)
        return result.logits.tolist() if name == "prefill" else result, sum(spy.rows)


@pytest.mark.filterwarnings("ignore:The prompt ends in a space")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("option", TABLE)
def test_pair(llama_folder, option, method):
    (name, base), (value, takers, setting) = METHODS[method], TABLE[option]
    if method not in takers:
        with pytest.raises(umbel.OptionError) as refusal:
            outcome(llama_folder, name, base | {option: value})
        assert option in str(refusal.value)
        assert name in str(refusal.value)
        return
    base = base | {key: v for key, v in setting.items() if key != "end" or name == "score"}
    if (option, method) in SPECIAL:
        with pytest.raises(umbel.OptionError, match=option):
            outcome(llama_folder, name, base | {option: 2})
    elif option == "overflow":
        with pytest.raises(umbel.OptionError, match="context holds 4"):
            outcome(llama_folder, name, base | {option: value})
    else:
        before, after = (outcome(llama_folder, name, base | each) for each in ({}, {option: value}))
        assert after[1] > before[1] if option == "use_cache" else after[0] != before[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"width": 2, "n": 3}, "n=3.*width=2"),
        ({"width": 6, "groups": 4, "diversity": 1}, "groups=4.*width=6"),
        ({"temperature": 0, "top_k": 5}, "top_k.*beam_search.*temperature"),
        ({"early_stopping": "maybe"}, "early_stopping"),
        ({"entmax": 1}, "entmax"),
        ({"temperature": 0, "top_n_sigma": 1}, "top_n_sigma.*beam_search.*temperature"),
        ({"top_n_sigma": -2}, "top_n_sigma"),
        ({"dry_base": 2}, "dry_base.*dry_multiplier"),
        ({"dry_multiplier": 1, "dry_base": 0.5}, "dry_base"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": [""]}, "dry_sequence_breakers"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["\ud800"]}, "dry_sequence_breakers"),
        *(({"bad_words": w}, "bad_words") for w in ([5], [""], [[]], [[-1]], [[351]], ["\ud800"])),
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode"),
        ({"context_length": 321}, "context_length.*320"),
        ({"context_length": 8, "context_stride": 9}, "context_stride"),
        ({"context_stride": 2}, "context_stride.*sliding"),
    ],
)
def test_conflicts(shared_model, options, words):
    with pytest.raises(umbel.OptionError, match=words):
        shared_model.beam_search("a", **options)
