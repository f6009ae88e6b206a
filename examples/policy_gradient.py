"""Teach a small model to alliterate, by group-relative policy gradient (GRPO; Shao et al., 2024).

Umbel draws a group of samples for each prompt from the model as it is now. A sample's advantage is
how far its reward is above its group's, and PyTorch makes the better samples likelier.

Usage: python examples/policy_gradient.py [MODEL [STEPS]]   (needs transformers and peft)
"""

import re
import sys
from typing import Any

import peft
import torch
import transformers

import umbel

PROMPTS = ["The sea is", "My sister"]
GROUP, TOKENS, TEMPERATURE = 12, 6, 0.8
RATE = 1e-3
CLIP = 0.2  # how far a token's probability may move on one batch of samples


def reward(text: str) -> float:
    """How many different words start with an s."""
    return len(set(re.findall(r"\bs[a-z]+", text.lower())))


def loss_of(
    model: torch.nn.Module, batch: dict[str, torch.Tensor], advantages: torch.Tensor
) -> torch.Tensor:
    ids, generated = batch["input_ids"], batch["completion_mask"][:, 1:]
    logits = model(ids[:, :-1], attention_mask=batch["attention_mask"][:, :-1]).logits
    logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    ratios = (logprobs - batch["logprobs"][:, 1:]).exp()  # now, over when the token was drawn
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(gains * generated).sum() / generated.sum()


def main(source: str = "EleutherAI/pythia-70m", steps: str = "8") -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    lora = peft.LoraConfig(lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, lora).to(device).eval()  # dropout would change the policy
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=RATE)
    # "processed" gives the log-probabilities at this temperature, which is what the loss compares.
    sampling: dict[str, Any] = {
        "temperature": TEMPERATURE,
        "logprobs_mode": "processed",
        "max_tokens": TOKENS,
    }

    with umbel.from_torch(model, tokenizer) as lm:
        for step in range(int(steps)):
            groups = lm.generate(PROMPTS, n=GROUP, seed=step, **sampling)
            texts = [completion.text for group in groups for completion in group.completions]
            rewards = torch.tensor(list(map(reward, texts))).float().view(len(PROMPTS), GROUP)
            print(f"Step {step}: reward {rewards.mean():.2f}, at best {max(texts, key=reward)!r}")

            spread = rewards.std(1, keepdim=True) + 1e-4
            advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).view(-1, 1)
            arrays = umbel.to_arrays(groups, pad_id=0)
            batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
            for part in torch.randperm(len(texts)).chunk(2):  # the second half is off-policy
                rows = {name: tensor[part] for name, tensor in batch.items()}
                loss_of(model, rows, advantages[part].to(device)).backward()
                optimiser.step()
                optimiser.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
