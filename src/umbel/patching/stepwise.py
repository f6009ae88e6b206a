"""The general way: transformers' own loop, which gets each step's logits from Umbel's branches."""

from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from umbel.api.language_model import LanguageModel
from umbel.patching.call import GenerateCall, StandIn


def run_stepwise(lm: LanguageModel, model: Any, call: GenerateCall) -> Any:
    call.config.prefill_chunk_size = None  # the engine chunks prompts itself
    on_branches = _OnBranches(lm, model, call)
    arguments = call.input_ids, call.processors, call.criteria, call.config
    if call.config.num_beams > 1:
        return on_branches._beam_search(*arguments, use_cache=False)
    if (streamer := call.given.get("streamer")) is not None:
        streamer.put(call.input_ids.cpu())
    return on_branches._sample(*arguments, streamer=streamer, use_cache=False)


class _OnBranches(StandIn):
    """A forward pass for whole sequences, each a token longer than one of the last step's."""

    def __init__(self, lm: LanguageModel, model: Any, call: GenerateCall) -> None:
        super().__init__(model)
        self._lm, self._call = lm, call
        # The columns that `prefill` does not read: those after the prompt, or the start token.
        self._tail = np.s_[:, 1 if call.has_encoder else call.width :]
        roots = lm.prefill(call.prompts, bos_token_id=call.start_token)
        tails = call.input_ids[:: call.copies][self._tail].tolist()
        LanguageModel.advance(lm, roots, tails)
        self._branches = {(number, *tails[number]): root for number, root in enumerate(roots)}

    def __call__(self, input_ids: torch.Tensor, **_: object) -> Any:
        tails = input_ids[self._tail].tolist()
        keys = [(row // self._call.copies, *tail) for row, tail in enumerate(tails)]
        if input_ids.shape[1] > self._call.width:
            self._branches = {key: self._branches[key[:-1]].fork()[0] for key in keys}
            tokens = [key[-1:] for key in self._branches]
            # A live model's own `advance` would look for changed weights at every step.
            LanguageModel.advance(self._lm, list(self._branches.values()), tokens)
        logits = np.stack([self._branches[key].logits for key in keys])  # [rows, vocabulary]
        return CausalLMOutput(logits=torch.from_numpy(logits)[:, None])

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **_: object) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def _update_model_kwargs_for_generation(self, _: object, kept: Any, **__: object) -> Any:
        return kept
