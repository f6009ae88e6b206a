"""LoRA adapters with random weights, as PEFT saves them."""

import peft
import torch

ALL = {"target_modules": "all-linear"}


def train(base, folder, settings, **saving):
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 8
    model.save_pretrained(folder, **saving)
    return model.eval()
