"""A `LanguageModel` on a module whose weights may change between calls."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Unpack
from weakref import WeakSet

import torch

from umbel.api.branch import Branch
from umbel.api.info import LoadedRunner, describe
from umbel.api.language_model import LanguageModel
from umbel.api.loading import place, start
from umbel.api.preparation import Call
from umbel.api.prompts import AnyPrompts
from umbel.api.stream import Start, Stream
from umbel.arguments import GenerateArgs
from umbel.backends.modules import probing
from umbel.backends.modules.runner import Dialect, ModuleRunner, device_of, evaluating
from umbel.backends.pytorch import devices
from umbel.backends.pytorch.network import TorchRunner
from umbel.checkpoints.checkpoint import Checkpoint, assemble
from umbel.checkpoints.naming import match_weights
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.tokenizer_objects import adopt
from umbel.decoding.scoring import Snapshot
from umbel.decoding.task import Prompt
from umbel.engine.thread import EngineThread
from umbel.errors import CheckpointError, OptionError, UmbelError, warn
from umbel.live import recognition
from umbel.live.weights import LiveTensor, fingerprint, unwrapped, without_peft
from umbel.model.architecture import Architecture
from umbel.model.weights import Weights
from umbel.options import LoadOptions
from umbel.protocols import Lease, Runner


class LiveModule:
    """Runs a module on Umbel's forward pass if the logits agree, and else on its own."""

    def __init__(
        self, module: Any, tokenizer: Any, settings: LoadOptions, context: int | None
    ) -> None:
        self._context = context
        self.settings, self.name = settings, recognition.name_of(unwrapped(module))
        self._module = module = unwrapped(module)
        self._placement = place(settings, home=str(device_of(module)))
        hub_model = without_peft(module) if recognition.is_hub_model(module) else None
        if settings.backend == "transformers" and hub_model is None:
            self._refuse("backend='transformers'", "it is not a model of transformers")
        with self._as_the_engine_would():
            self._plain, self._vocab_size = probing.first_call(module, hub_model)
            probing.check_batch_first(self._plain, self._vocab_size)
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
        if self.settings.backend == "transformers":
            self._must_run_itself("backend='transformers' asks for that")
            return None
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
            checkpoint = self._assemble(saved, model, weights)
            model = checkpoint.architecture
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
            runner.load(checkpoint.weights)
        return runner

    def opaque(self) -> Checkpoint:
        saved = recognition.outline(self._module, self._text, self._vocab_size)
        is_module = isinstance(self._module, torch.nn.Module)
        tensors = dict(self._module.named_parameters() if is_module else ()) or {"": torch.empty(0)}
        weights = {name: LiveTensor.of(tensor) for name, tensor in tensors.items()}
        return self._assemble(saved, saved.config.architecture(), weights)

    def start_itself(self, checkpoint: Checkpoint) -> LoadedRunner:
        if self._dialect is None:
            if self.settings.dtype not in ("auto", checkpoint.dtype):
                reason = f"its weights are {checkpoint.dtype}"
                self._refuse(f"dtype={self.settings.dtype!r}", reason)
            with self._as_the_engine_would():
                model = checkpoint.architecture
                self._dialect = probing.with_its_cache(self._plain, model, checkpoint.dtype)
            if type(self._dialect) is not Dialect and not self._dialect.caches:
                warn(
                    f"{self.name}'s cache fails or changes its logits, so it runs without: slowly."
                )
        backend = "the module" if self._dialect.caches else "the module, with no cache"
        backend = "transformers" if self.settings.backend == "transformers" else backend
        device, threads = devices.describe(device_of(self._module)), self.settings.threads
        where = device, devices.instruction_set(), threads or torch.get_num_threads()
        is_sure = self._context or recognition.is_hub_model(self._module)
        runner = ModuleRunner(self._dialect, threads, knows_context=bool(is_sure))
        return LoadedRunner(runner, backend, checkpoint.dtype, *where, 0, 0)

    def _assemble(self, saved: SavedModel, model: Architecture, weights: Weights) -> Checkpoint:
        """With the caller's context, which then is a limit."""
        if self._context:
            # Any other length is a guess, from an attribute's name.
            is_limit = recognition.is_hub_model(self._module) and not saved.conventions.any_length
            if self._context > model.context_length and (is_limit or model.decoder.positions):
                raise OptionError(
                    f"context_length={self._context} is above {self.name}'s own context, "
                    f"{model.context_length}. Lower it, or leave it out."
                )
            model = replace(model, context_length=self._context)
            saved = replace(saved, conventions=saved.conventions._replace(any_length=False))
        return assemble(saved, self.settings, model, weights)

    def _must_run_itself(self, reason: str) -> None:
        """Refuses the options that only Umbel's forward pass can honour."""
        settings, home = self.settings, device_of(self._module)
        homes = home, torch.device(home.type)
        moved = settings.device != "auto" and devices.find_device(settings.device) not in homes
        for name, given in (
            ("device", moved),
            ("backend", settings.backend == "native"),
            ("cache_memory", settings.cache_memory),
            ("compile", settings.compile),
            ("kernels", settings.kernels != "auto"),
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


class LiveModel(LanguageModel):
    def __init__(self, live: LiveModule) -> None:
        self._live, self._following = live, threading.RLock()
        self._seen: list[object] | None = live.fingerprint()
        self._current: WeakSet[Lease] = WeakSet()  # of branches whose logits are of these weights
        known = live.recognised()
        checkpoint = known or live.opaque()
        loaded = live.start(checkpoint) if known else live.start_itself(checkpoint)
        self._architecture = checkpoint.architecture
        info = describe(live.name, checkpoint, live.settings, loaded)
        super().__init__(checkpoint, loaded.runner, info)

    def refresh(self) -> None:
        """Read the module's weights again, and forget all that was computed from them."""
        self._follow(always=True)

    def load_adapter(self, source: object, name: str) -> NoReturn:
        raise OptionError(
            f"The adapter {name!r} cannot be loaded, since from_torch follows the module's own "
            "weights. Give it a PEFT model, or use umbel.load."
        )

    def stream(self, prompt: AnyPrompts = "", **options: Unpack[GenerateArgs]) -> Stream:
        return _LiveStream(partial(self._start, prompt, options), self._thread)

    def advance(
        self, branches: Sequence[Branch], tokens: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        self._follow()
        # The first token's log-probability comes from the logits that its branch holds.
        given = branches if isinstance(branches, Sequence) else ()
        prompts = {b: b._state(self).prompt for b in given if isinstance(b, Branch)}
        stale = [branch for branch, prompt in prompts.items() if prompt.lease not in self._current]
        fresh = self._extend([(prompts[branch], []) for branch in stale]) if stale else []
        for branch, (snapshot, _) in zip(stale, fresh, strict=True):
            branch._snapshot = branch._snapshot and snapshot
        return super().advance(branches, tokens)

    def _call(self, method: str, prompt: object, options: Mapping[str, Any]) -> Call:
        call = super()._call(method, prompt, options)
        self._follow()
        return call

    def _extend(self, work: list[tuple[Prompt, list[int]]]) -> list[tuple[Snapshot, list[float]]]:
        current, done = self._current, super()._extend(work)
        current.update(snapshot.prompt.lease for snapshot, _ in done if snapshot.prompt.lease)
        return done

    def _follow(self, *, always: bool = False) -> None:
        if self._thread.is_current:
            return  # a processor may call `encode`, while another thread waits for the engine
        with self._following:
            now = self._live.fingerprint()
            if now == self._seen and not always:
                return
            if (engine := self._thread.engine) is None:
                raise UmbelError("The model is closed. Call from_torch again.")
            self._seen = None  # until it has worked
            renew = self._renewal(engine.runner)
            self._thread.between_steps(lambda engine: engine.swap_runner(renew)).result()
            self._seen, self._current = now, WeakSet()

    def _renewal(self, runner: Runner) -> Callable[[], Runner]:
        """What the engine's thread calls for a runner on the new weights."""
        live = self._live
        known = live.recognised()
        checkpoint = known or live.opaque()
        if known is None:
            loaded = live.start_itself(checkpoint)
        elif replace(known.architecture, tied=self._architecture.tied) != self._architecture:
            raise CheckpointError(f"{live.name}'s shape has changed. Call from_torch again.")
        elif isinstance(runner, TorchRunner) and known.architecture == self._architecture:
            return partial(live.reload, runner, known)  # which keeps its pool and its kernels
        else:
            loaded = live.start(known, dtype=self.info.dtype, cache_memory=self.info.cache_bytes)
        self._architecture = checkpoint.architecture
        self.info = describe(live.name, checkpoint, live.settings, loaded)
        return lambda: loaded.runner


class _LiveStream(Stream):
    """Closing it waits for the step under way, which may have the module in eval mode."""

    def __init__(self, start: Start, thread: EngineThread) -> None:
        super().__init__(start)
        self._thread = thread

    def close(self) -> None:
        super().close()
        with suppress(UmbelError):  # the model is closed, or this is the engine's own thread
            self._thread.between_steps(lambda _: None).result()
