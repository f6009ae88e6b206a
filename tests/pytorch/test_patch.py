"""umbel.patch, against the same calls without it."""

import copy
import gc
import io
import threading
import warnings
import weakref
from functools import cache
from itertools import product

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from scipy import stats
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import umbel
from tests.checkpoints import test_families
from tests.support import hub_models, oracle, seq2seq_models, tiny
from tests.support.patching import assert_equal, assert_same_call, on_umbel, original
from umbel.live import model as live
from umbel.openai_api.fields import FieldError, RequestBody
from umbel.patching import generate as patched

PAD = 2
PROMPTS = [tiny.random_ids(length, length) for length in (9, 3, 18)]
CONFIGS = {
    "gpt2": hub_models.gpt2(),  # whose end token is past its vocabulary
    "llama": hub_models.llama_like(),
    "peft": hub_models.llama_like(),
    "t5": hub_models.t5(),
    "bart": seq2seq_models.bart(),
    "opt": transformers.OPTConfig(  # no family of Umbel's
        vocab_size=tiny.VOCAB,
        hidden_size=24,
        ffn_dim=30,
        num_hidden_layers=1,
        num_attention_heads=2,
    ),
}


@cache
def tokenizer():
    inner = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer())
    names = {"eos_token": "</s>", "pad_token": "<|turn|>", "padding_side": "left"}
    names["model_input_names"] = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def with_lora(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.2)
    return model.eval()


def build(name):
    config = copy.deepcopy(CONFIGS[name])
    model = hub_models.randomise(oracle.auto_class(config).from_config(config)).eval()
    if name == "bart":
        model.generation_config.update(forced_bos_token_id=5, forced_eos_token_id=1)
    return with_lora(model) if name == "peft" else model


def fresh(name="llama"):
    return umbel.patch(build(name), tokenizer(), threads=1)


shared = cache(fresh)


def batch(prompts=PROMPTS, side="left"):
    padded = tokenizer().pad({"input_ids": prompts}, padding_side=side, return_tensors="pt")
    return dict(padded)


ONE = {**batch(PROMPTS[:1]), "max_new_tokens": 6}


@cache
def ordinary(name):
    """A padded batch, and tokens that its rows generate: so ends and bans have an effect."""
    model = shared(name)
    inputs = batch(side="right" if model.config.is_encoder_decoder else "left")
    inputs |= {"max_new_tokens": 8, "pad_token_id": PAD}
    return inputs, original(model, **inputs, eos_token_id=None)[:, -8:].tolist()


class Counting(transformers.LogitsProcessor):
    """It has a state, and treats rows unlike: it must get whole batches, once a step."""

    step = 0

    def __call__(self, input_ids, scores):
        self.step = self.step % 8 + 1
        favourites = torch.arange(len(scores))[:, None] + 10 * self.step + input_ids[:, -1:] % 7
        return scores.scatter_add(1, favourites, torch.full(favourites.shape, 3.0))


class AfterAMultiple(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] % 3 == 0


SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
# From the tokens of `ordinary`. Each of these is one request.
TRANSLATED = {
    "greedy": lambda _: {},
    "as a dict": lambda _: {"return_dict_in_generate": True},
    "ends": lambda seen: {"eos_token_id": [seen[0][2], seen[1][4]]},
    "ends as padding": lambda seen: {"eos_token_id": seen[0][2], "pad_token_id": None},
    "no end": lambda _: {"eos_token_id": None, "use_cache": False},
    "least": lambda seen: {"eos_token_id": [seen[0][1], seen[1][3]], "min_new_tokens": 3},
    "least in all": lambda seen: {"eos_token_id": seen[0][1], "min_length": 21},
    "most in all": lambda _: {"max_new_tokens": None, "max_length": 23},
    "bans": lambda seen: {"suppress_tokens": seen[0][:2], "bad_words_ids": [seen[1][1:2]]},
    "phrases": lambda seen: {
        "bad_words_ids": [[PROMPTS[1][-1], seen[1][0]], seen[0][1:3], seen[2][:3]]
    },
    "beams' phrases": lambda seen: {"num_beams": 2, "bad_words_ids": [row[:2] for row in seen]},
    "repeats": lambda _: {**ONE, "repetition_penalty": 0.6, "no_repeat_ngram_size": 2},
    "one to draw": lambda _: {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    "beams": lambda seen: {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": seen[0][2]},
    "short beams": lambda seen: {
        **{"num_beams": 3, "num_return_sequences": 3, "length_penalty": -0.5, "pad_token_id": 0},
        **{"early_stopping": True, "eos_token_id": [seen[1][0], seen[2][1]]},
    },
    "stop strings": lambda seen: {
        "stop_strings": [tokenizer().decode(row[2:4]) for row in seen],
        "tokenizer": tokenizer(),
    },
    "criteria": lambda _: {"stopping_criteria": StoppingCriteriaList([AfterAMultiple()])},
    "criteria with no end": lambda _: {
        "stopping_criteria": StoppingCriteriaList([AfterAMultiple()]),
        "eos_token_id": None,
    },
}
# These take transformers' loop, so that even samples are the same.
STEPWISE = {
    "scores": lambda seen: {**SCORES, "eos_token_id": seen[0][2]},
    "beams' scores": lambda seen: {**SCORES, "num_beams": 3, "eos_token_id": seen[0][2]},
    "samples' scores": lambda _: {**SCORES, "do_sample": True, "num_return_sequences": 2},
    "sampled beams": lambda _: {"num_beams": 2, "do_sample": True, "top_p": 0.9},
    "beams' criteria": lambda _: {
        "num_beams": 2,
        "stopping_criteria": StoppingCriteriaList([AfterAMultiple()]),
    },
    "a phrase in the padding": lambda seen: {
        "bad_words_ids": [[PAD, *PROMPTS[1], seen[1][0]], [0, seen[0][0]]]  # 0 starts T5's decoder
    },
    "forced": lambda seen: {"forced_eos_token_id": 7, "begin_suppress_tokens": seen[0][:1]},
    "allowed": lambda _: {"prefix_allowed_tokens_fn": lambda row, ids: [row + 4, len(ids)]},
    "processors": lambda _: {"logits_processor": LogitsProcessorList([Counting()])},
    "out of Umbel's range": lambda _: {
        "num_beams": 2,
        "length_penalty": -33.0,
        "max_new_tokens": 2,
    },
}


@pytest.fixture
def stepwise_calls(monkeypatch):
    calls, run = [], patched.run_stepwise
    monkeypatch.setattr(patched, "run_stepwise", lambda *given: calls.append(1) or run(*given))
    return calls


def table():
    """Every case on every model. CI has them all on one, and on the others those that differ."""
    by_model = "ends", "least in all", "beams", "short beams", "beams' scores"
    for name, case in product(["gpt2", "llama", "peft", "t5"], TRANSLATED | STEPWISE):
        marks = [] if name == "llama" or case in by_model else [pytest.mark.large]
        yield pytest.param(name, case, marks=marks)


@pytest.mark.parametrize(("name", "case"), list(table()))
def test_a_call_gives_the_same_tensors(name, case, stepwise_calls):
    inputs, seen = ordinary(name)
    arguments = inputs | (TRANSLATED | STEPWISE)[case](seen)
    assert_same_call(shared(name), **arguments)
    assert len(stepwise_calls) == (case in STEPWISE)


@pytest.mark.parametrize("case", ["greedy", "beams", "beams' scores"])
@pytest.mark.parametrize("name", ["bart", "opt"])
def test_forced_tokens_and_a_model_of_no_known_family(name, case):
    inputs, seen = ordinary(name)
    assert_same_call(shared(name), **inputs | (TRANSLATED | STEPWISE)[case](seen))


@pytest.mark.large
@pytest.mark.parametrize("family", test_families.CONFIGS)
def test_every_family(family, tmp_path):
    model = hub_models.save(test_families.CONFIGS[family], tmp_path)
    umbel.patch(model, tokenizer(), threads=1)
    # In transformers, a convolution's biases let padding change a row.
    prompts = [PROMPTS[0], PROMPTS[2][:9]] if family == "lfm2, biases" else PROMPTS[:2]
    inputs = {**batch(prompts, "right" if model.config.is_encoder_decoder else "left")}
    inputs["use_cache"] = family != "t5, gated"  # its cache is only as deep as the encoder
    for settings in {}, {"num_beams": 2, **SCORES}:
        assert_same_call(model, 1e-3, **inputs, **settings, max_new_tokens=3, pad_token_id=PAD)


def test_padding_changes_no_row_even_where_it_does_in_transformers(tmp_path):
    model = hub_models.save(test_families.CONFIGS["lfm2, biases"], tmp_path)
    umbel.patch(model, tokenizer(), threads=1)
    settings = {**SCORES, "max_new_tokens": 3, "pad_token_id": PAD}
    ours = on_umbel(model, **batch(PROMPTS[:2], "left"), **settings)
    alone = original(model, **batch(PROMPTS[1:2], "left"), **settings)
    assert_equal(torch.stack(ours.logits)[:, 1], torch.stack(alone.logits)[:, 0])


def test_a_call_can_lift_the_models_forced_tokens():
    lifted = {"forced_bos_token_id": None, "forced_eos_token_id": None}
    assert 5 not in assert_same_call(shared("bart"), **ONE, **lifted)


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 0.3}, {"no_repeat_ngram_size": 1}], ids=str
)
def test_padding_counts_as_a_repeat_just_where_it_does_in_transformers(settings):
    inputs, seen = ordinary("llama")
    padding = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, seen[1][0])
    assert_same_call(shared("llama"), **inputs | {"input_ids": padding}, **settings)


def test_the_ways_to_give_inputs_and_settings():
    model, ids = fresh(), batch()["input_ids"]
    assert_equal(model.generate(ids[2:]), original(model, inputs=ids[2:]))  # the default length
    assert_same_call(model, max_new_tokens=3)  # from BOS
    assert_same_call(model, inputs=ids, pad_token_id=PAD, max_new_tokens=3)  # an inferred mask
    assert_same_call(model, **ONE, prompt_lookup_num_tokens=3)
    config = GenerationConfig(num_beams=2, max_new_tokens=4, pad_token_id=PAD, eos_token_id=1)
    assert_equal(model.generate(ids, config), original(model, inputs=ids, generation_config=config))
    model.generation_config.update(num_beams=3, num_return_sequences=3, max_new_tokens=2)
    assert assert_same_call(model, **batch()).shape == (9, 20)
    begun = torch.tensor([[0, 7, 8]] * 3)
    assert_same_call(shared("t5"), **ordinary("t5")[0], decoder_input_ids=begun, num_beams=2)
    assert_same_call(shared("t5"), **batch(), decoder_start_token_id=9, max_new_tokens=4)


def test_stop_strings_need_no_second_tokenizer():
    inputs, seen = ordinary("llama")
    inputs = inputs | {"stop_strings": tokenizer().decode(seen[0][:2])}
    expected = original(shared("llama"), **inputs, tokenizer=tokenizer())
    assert_equal(on_umbel(shared("llama"), **inputs), expected)
    assert expected[0, -1] == PAD


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"forced_eos_token_id": 7}], ids=str)
def test_a_row_that_is_padded_on_the_right_goes_on_from_its_own_end(settings):
    model, settings = shared("llama"), settings | {"max_new_tokens": 5}
    left, right = batch(), batch(side="right")
    expected = torch.cat([right["input_ids"], original(model, **left, **settings)[:, -5:]], 1)
    assert_equal(on_umbel(model, **right, **settings), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},  # transformers' top-k of 50
        {"top_k": 0, "temperature": 0.5, "top_p": 0.7, "repetition_penalty": 1.5},
        {"top_k": 20, "temperature": 1.7, "min_p": 0.3},
        {"typical_p": 0.3},
    ],
    ids=str,
)
def test_samples_follow_the_same_distribution(settings, stepwise_calls):
    model, count = shared("llama"), 1500
    arguments = ONE | settings | {"do_sample": True, "max_new_tokens": 1}
    expected = original(model, **arguments, **SCORES).scores[0][0].double().softmax(0).numpy()
    torch.manual_seed(0)
    drawn = on_umbel(model, **arguments, num_return_sequences=count)[:, -1]
    counts, kept = np.bincount(drawn, minlength=tiny.VOCAB), expected > 0
    assert not stepwise_calls
    assert (counts > 0).tolist() == kept.tolist()
    assert stats.chisquare(counts[kept], expected[kept] * count).pvalue > 1e-3


def test_manual_seed_repeats_samples_and_only_samples_draw():
    model = shared("llama")
    arguments = batch(PROMPTS[:1] * 2) | {"do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(1)
    first, second = (model.generate(**arguments, max_new_tokens=6) for _ in range(2))
    assert len(torch.cat([first, second]).unique(dim=0)) == 8
    torch.manual_seed(1)
    model.generate(**ONE)
    assert_equal(model.generate(**arguments, max_new_tokens=6, streamer=Recorder()), first)


class Recorder(list):
    put = list.append

    def end(self):
        self.append(torch.tensor(-1))


@pytest.mark.parametrize(
    ("name", "case"), [("llama", "stop strings"), ("llama", "scores"), ("t5", "ends")]
)
def test_a_streamer_hears_the_same(name, case):
    (inputs, seen), ours, theirs = ordinary(name), Recorder(), Recorder()
    arguments = inputs | (TRANSLATED | STEPWISE)[case](seen)
    on_umbel(shared(name), **arguments, streamer=ours)
    original(shared(name), **arguments, streamer=theirs)
    torch.testing.assert_close(ours, theirs)


def test_a_text_streamer_on_another_thread():
    model = shared("llama")
    streamer = transformers.TextIteratorStreamer(tokenizer(), skip_prompt=True, timeout=60)
    threading.Thread(target=model.generate, kwargs=ONE | {"streamer": streamer}).start()
    assert "".join(streamer) == tokenizer().decode(original(model, **ONE)[0, -6:])


def test_a_streamer_that_raises_stops_the_work():
    class Failing(Recorder):
        def put(self, value):
            if value.ndim == 1:
                raise KeyboardInterrupt

    model = shared("llama")
    with pytest.raises(KeyboardInterrupt):
        model.generate(**ONE | {"max_new_tokens": 2000}, eos_token_id=None, streamer=Failing())
    for _ in range(2):  # the second starts a whole step later
        assert_same_call(model, **ONE)
    assert model.generate.language_model().statistics().running == 0


@pytest.mark.filterwarnings("error::umbel.UmbelWarning")
@pytest.mark.parametrize("name", ["llama", "peft"])
def test_a_pipeline(name):
    texts, settings = ["An umbel is", "Once upon a time there was"], {"batch_size": 2}
    settings |= {"do_sample": False, "max_new_tokens": 6, "num_beams": 2}
    model = build(name)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer(), device="cpu")
    expected = pipe(texts, **settings)
    umbel.patch(model, tokenizer(), threads=1)
    model.get_output_embeddings().forward = None  # so the original would fail
    assert pipe(texts, **settings) == expected


@pytest.mark.filterwarnings("error::umbel.UmbelWarning")
def test_a_trainers_predictions(tmp_path):
    model, rows = build("t5"), [{"input_ids": ids, "labels": ids[:3]} for ids in PROMPTS]
    settings = transformers.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, generation_max_length=6, use_cpu=True, report_to=[]
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    trainer = transformers.Seq2SeqTrainer(model, settings, collator, processing_class=tokenizer())
    expected = trainer.predict(rows).predictions.tolist()
    umbel.patch(model, tokenizer(), threads=1)
    assert trainer.predict(rows).predictions.tolist() == expected


def falls_back(model, cause, **arguments):
    torch.manual_seed(0)
    theirs = original(model, **copy.deepcopy(arguments))
    torch.manual_seed(0)
    with pytest.warns(umbel.UmbelWarning, match=cause) as caught:
        ours = model.generate(**arguments)
    assert [each.category for each in caught].count(umbel.UmbelWarning) == 1
    assert_equal(*(getattr(each, "sequences", each) for each in (ours, theirs)))
    return ours


@pytest.mark.parametrize(
    "arguments",
    [
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"inputs_embeds": torch.ones(1, 9, 36), "input_ids": None},
        {"past_key_values": transformers.DynamicCache()},
        {"position_ids": torch.arange(9)[None] * 2},
        {"guidance_scale": 1.5},
        {"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1, 1, 1, 1]]), "do_sample": True},
        {"max_new_tokens": 3000, "max_time": 1e-9},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_umbel_cannot_honour_runs_the_original(arguments):
    model, ours, theirs = fresh(), Recorder(), Recorder()
    original(model, **copy.deepcopy(ONE | arguments), streamer=theirs)
    falls_back(model, next(iter(arguments)), **ONE | arguments, streamer=ours)
    assert len(ours) == len(theirs)
    assert_same_call(model, **ONE)


def test_an_assistant_and_hooks_run_the_original():
    model, seen = fresh(), []
    falls_back(model, "assistant_model", **ONE, assistant_model=build("llama"))
    model.enable_input_require_grads()
    assert_same_call(model, **ONE)
    with model.model.norm.register_forward_hook(lambda *_: seen.append(1)):
        falls_back(model, "hook on model.norm", **ONE)
    assert len(seen) == 2 * 6


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_new_token": 3},
        {"num_return_sequences": 2},
        {"do_sample": True, "temperature": 0.0},
        {"max_new_tokens": None, "max_length": 4},
        {"num_beams": 2, "streamer": Recorder()},
        {"suppress_tokens": [1], "bad_words_ids": [[9999]]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_a_wrong_call_gets_the_same_error(arguments):
    errors = []
    for generate in original, lambda model, **given: model.generate(**given):
        with pytest.raises(ValueError, match=r"\w") as caught:
            generate(shared("llama"), **ONE | arguments)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_peft_put_on_after_the_patch_and_its_switches():
    base = fresh()
    plain = assert_same_call(base, **ONE)
    model = with_lora(base)
    assert not torch.equal(assert_same_call(model, **ONE), plain)
    with model.disable_adapter():
        assert_equal(on_umbel(model, **ONE), plain)
    mixed = batch(PROMPTS[:1] * 2) | {"adapter_names": ["__base__", "default"], "max_new_tokens": 6}
    assert_equal(falls_back(model, "adapter_names", **mixed)[:1], plain)
    assert_same_call(model.merge_and_unload(), **ONE)


def test_prompt_tuning_runs_the_original():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = umbel.patch(peft.get_peft_model(build("llama"), config), tokenizer(), threads=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Position ids")
        falls_back(model, "prompt tuning", **ONE)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, SCORES], ids=str)
def test_each_call_checks_the_weights_once(settings, monkeypatch):
    model, checks, fingerprint = fresh(), [], live.fingerprint
    before = assert_same_call(model, **ONE)
    model.lm_head.weight.data.neg_()
    monkeypatch.setattr(live, "fingerprint", lambda each: checks.append(1) or fingerprint(each))
    after = assert_same_call(model, **ONE, **settings)
    assert not torch.equal(getattr(after, "sequences", after), before)
    assert len(checks) == 1


def test_a_resized_or_cast_model():
    model = fresh()
    model.resize_token_embeddings(360, mean_resizing=False)
    model.lm_head.weight.data[355] = model.lm_head.weight.data[original(model, **ONE)[0, 9]] * 9
    assert 355 in assert_same_call(model, **ONE)  # though the tokenizer lacks it
    assert model.bfloat16().generate.language_model().info.dtype == "bfloat16"


def test_a_copy_has_its_own_weights():
    model, file = fresh(), io.BytesIO()
    expected = original(model, **ONE)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.lm_head.weight.data.neg_()
    for each in copies:
        assert_equal(on_umbel(each, **ONE), expected)


@pytest.mark.parametrize("name", ["llama", "opt"])
def test_unpatching_or_dropping_a_model_frees_the_engine(name):
    model = build(name)
    attributes = set(vars(model))
    assert umbel.patch(umbel.patch(model, tokenizer()), tokenizer()) is model
    first = weakref.ref(model.generate.language_model())
    assert umbel.unpatch(umbel.unpatch(model)) is model
    assert first() is None
    assert "generate" not in set(vars(model)) - attributes
    second = weakref.ref(umbel.patch(model).generate.language_model())
    del model
    gc.collect()
    assert second() is None


def test_what_cannot_be_patched():
    with pytest.raises(umbel.OptionError, match=r"Linear.*from_torch"):
        umbel.patch(torch.nn.Linear(2, 2), tokenizer())
    model = build("llama")
    with pytest.raises(umbel.OptionError, match="Did you mean dtype"):
        umbel.patch(model, tokenizer(), dtyp="int8")
    with pytest.raises(umbel.OptionError, match="chat_template"):
        umbel.patch(model, tokenizer(), chat_template="{{ x }}")
    assert "generate" not in vars(model)
    model.generate = print
    with pytest.raises(umbel.OptionError, match="generate of its own"):
        umbel.patch(model, tokenizer())
    assert umbel.unpatch(model).generate is print


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("num_beams", "Did you mean width? "),
        ("max_new_tokens", "Did you mean max_tokens? "),
        ("pad_token_id", ""),
        ("input_ids", ""),
    ],
)
def test_transformers_names_lead_to_the_option_or_to_patch(shared_model, name, hint):
    with pytest.raises(umbel.OptionError) as caught:
        shared_model.generate("Hi", **{name: 1})
    way_out = "To keep transformers' arguments, use umbel.patch."
    assert str(caught.value) == f"{name} is not an option. {hint}{way_out}"


@pytest.mark.parametrize(
    ("name", "hint"), [("num_beams", "Did you mean width?"), ("pad_token_id", "Leave it out.")]
)
def test_a_request_gets_those_hints_too(name, hint):
    with pytest.raises(FieldError) as caught:
        RequestBody.parse({name: 1}, ["eos_token_id", "width"])
    assert str(caught.value).endswith(hint)


def test_a_processor_of_transformers_leads_to_patch(shared_model):
    for given in Counting(), LogitsProcessorList([transformers.TopKLogitsWarper(3)]):
        with pytest.raises(umbel.OptionError, match=r"umbel\.patch.*logits_processor"):
            shared_model.generate("Hi", processors=given)
