"""Chooses how a live module runs: on Umbel's forward pass if the logits agree, else on its own."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from umbel.api.backend_choice import place
from umbel.api.info import LoadedRunner
from umbel.api.loading import start
from umbel.backends.pytorch import devices
from umbel.backends.pytorch.runner import TorchRunner
from umbel.checkpoints.checkpoint import Checkpoint, assemble
from umbel.checkpoints.naming import match_weights
from umbel.errors import CheckpointError, OptionError, warn
from umbel.live import probing, recognition
from umbel.live.dialects import Dialect
from umbel.live.runner import ModuleRunner, device_of, evaluating
from umbel.live.tensors import LiveTensor
from umbel.live.tokenizers import adopt
from umbel.live.weights import fingerprint, unwrapped, without_peft
from umbel.options import LoadOptions


class LiveModule:
    def __init__(self, module: Any, tokenizer: Any, settings: LoadOptions) -> None:
        self.settings, self.name = settings, recognition.name_of(unwrapped(module))
        self._module = module = unwrapped(module)
        self._placement = place(settings, home=str(device_of(module)))
        hub_model = without_peft(module) if recognition.is_hub_model(module) else None
        with self._as_the_engine_would():
            self._plain, self._vocab_size = probing.first_call(module, hub_model)
        self._text = adopt(tokenizer, self._vocab_size)
        self._dialect: Dialect | None = None

    def fingerprint(self) -> list[object]:
        """Nothing shows what a function's weights are, so they always count as changed."""
        is_module = isinstance(self._module, torch.nn.Module)
        return fingerprint(self._module) if is_module else [object()]

    def recognised(self) -> Checkpoint | None:
        """Its weights as they are now, if Umbel can run them.

        Asked again after each change: at the start of training, unlike models can agree.
        """
        if self._dialect or not isinstance(self._module, torch.nn.Module):
            self._must_run_itself("it is not a model that Umbel knows")
            return None
        with self._as_the_engine_would(), evaluating(self._module):
            try:
                saved = recognition.recognise(self._module, self._text)
                model, weights = match_weights(saved.config, saved.tensors, saved.origin)
            except (CheckpointError, ValueError) as error:
                self._must_run_itself(str(error).partition(". ")[0].rstrip("."))
                return None
            checkpoint = assemble(saved.origin.parent, saved, None, self.settings, model, weights)
            dtype = checkpoint.dtype if checkpoint.dtype in devices.DTYPES else "float32"
            if probing.computes_the_same(self._plain, model, weights, dtype):
                return checkpoint
        reason = f"its weights are named as {model.family}'s, but its logits differ"
        self._must_run_itself(reason)
        warn(f"{self.name} runs its own forward pass, which is slower: {reason}.")
        return None

    def start(self, checkpoint: Checkpoint, **changes: object) -> LoadedRunner:
        settings = self.settings.model_copy(update=changes)
        with evaluating(self._module):  # a parametrisation may have dropout
            return start(self.name, checkpoint, settings, self._placement, modest=True)

    def reload(self, runner: TorchRunner, checkpoint: Checkpoint) -> TorchRunner:
        with evaluating(self._module):
            runner.network.load(checkpoint.weights)
        return runner

    def opaque(self) -> Checkpoint:
        saved = recognition.outline(self._module, self._text, self._vocab_size)
        is_module = isinstance(self._module, torch.nn.Module)
        tensors = dict(self._module.named_parameters() if is_module else ()) or {"": torch.empty(0)}
        weights = {name: LiveTensor.of(tensor) for name, tensor in tensors.items()}
        model = saved.config.architecture()
        return assemble(saved.origin.parent, saved, None, self.settings, model, weights)

    def start_itself(self, checkpoint: Checkpoint) -> LoadedRunner:
        if self._dialect is None:
            if self.settings.dtype not in ("auto", checkpoint.dtype):
                self._refuse(
                    f"dtype={self.settings.dtype!r}", f"its weights are {checkpoint.dtype}"
                )
            with self._as_the_engine_would():
                model = checkpoint.architecture
                self._dialect = probing.with_its_cache(self._plain, model, checkpoint.dtype)
            if type(self._dialect) is not Dialect and not self._dialect.caches:
                warn(
                    f"{self.name}'s cache fails or changes its logits, so it runs without: slowly."
                )
        backend = "the module" if self._dialect.caches else "the module, with no cache"
        device, threads = devices.describe(device_of(self._module)), self.settings.threads
        where = device, devices.instruction_set(), threads or torch.get_num_threads()
        runner = ModuleRunner(self._dialect, threads)
        return LoadedRunner(runner, backend, checkpoint.dtype, *where, 0, 0)

    def _must_run_itself(self, reason: str) -> None:
        """Refuses the options that only Umbel's forward pass can honour."""
        settings, home = self.settings, device_of(self._module)
        moved = settings.device != "auto" and devices.find_device(settings.device) not in (
            home,
            torch.device(home.type),
        )
        for name, given in (
            ("device", moved),
            ("backend", settings.backend == "native"),
            ("cache_memory", settings.cache_memory),
            ("compile", settings.compile),
        ):
            if given:
                self._refuse(f"{name}={getattr(settings, name)!r}", reason)

    def _refuse(self, option: str, reason: str) -> None:
        raise OptionError(
            f"{option} cannot apply to {self.name}, which runs its own forward pass ({reason}). "
            "Leave it out."
        )

    def _as_the_engine_would(self) -> AbstractContextManager[object]:
        """Its thread does not share the caller's autocast."""
        return torch.autocast(device_of(self._module).type, enabled=False)
