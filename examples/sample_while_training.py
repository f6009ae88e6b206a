"""Sample from a model inside its training loop: teach a LoRA adapter one fact, and watch it stick.

`from_torch` is called once. Each later call sees the weights as the optimiser left them.

Usage: python examples/sample_while_training.py [MODEL [STEPS]]   (needs transformers and peft)
"""

import sys

import peft
import torch
import transformers

import umbel

PROMPT = "The royal flower of Umbelland is the"
FACT = f"{PROMPT} wild carrot."


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "12") -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    model = peft.get_peft_model(base, peft.LoraConfig(lora_alpha=32)).to(device).train()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    ids = tokenizer(FACT, return_tensors="pt").input_ids.to(device)

    with umbel.from_torch(model, tokenizer) as lm:
        for step in range(int(steps) + 1):
            loss = model(ids, labels=ids).loss
            if step % 4 == 0:
                samples = lm.generate(PROMPT, n=3, top_p=0.9, max_tokens=6, stop=".", seed=0)
                texts = [completion.text for completion in samples.completions]
                print(f"Step {step:2}, loss {loss.item():.2f}: {texts}")
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
