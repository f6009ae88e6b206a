"""transformers, as the judge of what a model should compute."""

import torch
import transformers


def load(source, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()


@torch.inference_mode()
def logprobs(model, ids):
    """[positions, vocabulary]"""
    return model(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()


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
    return output[0, len(ids) :].tolist()


def all_tokens(completion):
    """With the end token, as transformers returns them."""
    return completion.tokens + [completion.end_token] * (completion.end_token is not None)
