"""umbel.patch on real weights in float32. tests/pytorch/test_patch.py has the whole table."""

import peft
import pytest
import torch
import transformers

import umbel
from tests.support.patching import assert_same_call

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::umbel.UmbelWarning")]

TEXTS = ["The capital of France is", "Translate to German: How old are you?"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def opened(name, kind="AutoModelForCausalLM", side="left"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32), tokenizer


def assert_same_calls(model, tokenizer, length=4):
    inputs = {**tokenizer(TEXTS, padding=True, return_tensors="pt"), "max_new_tokens": length}
    assert_same_call(model, **inputs, stop_strings=["the", "Paris"], tokenizer=tokenizer)
    assert_same_call(model, **inputs, num_beams=2, num_return_sequences=2)
    scores = {"return_dict_in_generate": True, "output_scores": True}
    assert_same_call(model, 1e-3, **inputs, **scores, do_sample=True)


def test_gpt2():
    model, tokenizer = opened("openai-community/gpt2")
    assert_same_calls(umbel.patch(model, tokenizer), tokenizer)


def test_flan_t5():
    model, tokenizer = opened("google/flan-t5-small", "AutoModelForSeq2SeqLM", "right")
    assert_same_calls(umbel.patch(model, tokenizer), tokenizer, length=8)


def test_smollm2_and_then_a_lora_through_a_pipeline():
    model, tokenizer = opened(SMOL)
    assert_same_calls(umbel.patch(model, tokenizer), tokenizer)

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    ours = pipe(TEXTS[0], max_new_tokens=4, do_sample=False)
    umbel.unpatch(model)
    assert ours == pipe(TEXTS[0], max_new_tokens=4, do_sample=False)
