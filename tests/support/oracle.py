"""transformers, as the judge of what a model should compute."""

import torch
import transformers


def auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load(source, dtype="float32"):
    config = transformers.AutoConfig.from_pretrained(source)
    # Its default attention leaves out the cap on scores.
    options = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    has_experts = any("experts" in name for name in config.get_text_config().to_dict())
    if has_experts and hasattr(config, "_experts_implementation"):
        options["experts_implementation"] = "eager"  # the default refuses odd sizes
    return auto_class(config).from_pretrained(source, dtype=dtype, **options).eval()


def _first_new(model, ids):
    return 1 if model.config.is_encoder_decoder else len(ids)


@torch.inference_mode()
def logprobs(model, ids, source=None):
    """[positions, vocabulary]"""
    inputs = {"decoder_input_ids": torch.tensor([ids])} if source else {}
    return (
        model(input_ids=torch.tensor([source or ids]), **inputs)
        .logits[0]
        .double()
        .log_softmax(-1)
        .numpy()
    )


@torch.inference_mode()
def greedy(model, ids, count, **options):
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return output[0, _first_new(model, ids) :].tolist()


@torch.inference_mode()
def assert_same_beams(lm, model, ids, *, width, n, max_tokens, ends, **shared):
    """`shared` are options that the two name alike."""
    ours = lm.beam_search(ids, width=width, n=n, max_tokens=max_tokens, eos_token_id=ends, **shared)
    renamed = {"no_repeat_ngram": "no_repeat_ngram_size", "min_tokens": "min_new_tokens"}
    theirs = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        num_beams=width,
        num_return_sequences=n,
        max_new_tokens=max_tokens,
        eos_token_id=ends,
        pad_token_id=ends[0],
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **{renamed.get(name, name): value for name, value in shared.items()},
    )
    lengths = (theirs.beam_indices >= 0).sum(1)
    expected = [
        s[_first_new(model, ids) :][:k].tolist()
        for s, k in zip(theirs.sequences, lengths, strict=True)
    ]
    assert [all_tokens(completion) for completion in ours.completions] == expected
    for completion, score in zip(ours.completions, theirs.sequences_scores, strict=True):
        assert abs(completion.score - score) < 1e-3
    return ours


def all_tokens(completion):
    """With the end token, as transformers returns them."""
    return completion.tokens + [completion.end_token] * (completion.end_token is not None)
