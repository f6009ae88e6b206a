"""Two things to do with a Triton kernel where there is no GPU: interpret it, and compile it.

TRITON_INTERPRET=1 would fix the choice for the whole process, when Triton is imported.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

# What one block may use, by compute capability: an A100, an RTX 4090 or L4, and an H100.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


@contextmanager
def interpreted():
    """Kernels run on CPU tensors. Yields the names of those launched, as a list that grows.

    Beyond Triton's interpreter, this refuses an address outside the launch's own tensors, and one
    that a program writes and another uses. It fills new tensors with NaN, rounds to bfloat16 as a
    card does, and sums a product in one order whatever its shape.
    """
    launches, bounds, accesses = [], [], []
    rewritten = cache(lambda function: interpreter.InterpretedFunction(function).rewrite())

    def run(kernel, *args, grid, warmup, **options):
        tensors = [each for each in (*args, *options.values()) if isinstance(each, torch.Tensor)]
        bounds[:] = [(t.data_ptr(), t.data_ptr() + _extent(t)) for t in tensors]
        launches.append(kernel.__name__)
        accesses.clear()
        with np.errstate(all="ignore"):
            interpreter.GridExecutor(rewritten(kernel.fn), kernel.arg_names, grid)(*args, **options)
        _assert_no_race(accesses)

    def checked(access, mask_at):
        def method(builder, pointers, *rest):
            used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                home = next((start for start, end in bounds if start <= low and high < end), None)
                assert home, "out of bounds"
                accesses.append(_Access(builder.grid_idx, home, used, writes=mask_at == 1))
            return access(builder, pointers, *rest)

        return method

    # The interpreter would patch the language anew for every call, which takes most of its time.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
        # Its checks for overflow take half of what is left, and report nothing.
        options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        patch.setattr(interpreter.interpreter_builder, "options", options)
        _remember_types(patch)
        patch.setattr(JITFunction, "run", run)
        patch.setattr(JITFunction, "__call__", lambda f, *a, **k: rewritten(f.fn)(*a, **k))
        patch.setattr(InterpreterBuilder, "create_dot", _dot)
        patch.setattr(interpreter, "_convert_float", _converted)
        for name, mask_at in ("create_masked_load", 0), ("create_masked_store", 1):
            patch.setattr(
                InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_at)
            )
        torch._C._set_deterministic_algorithms(True)  # the public function imports a compiler
        try:
            yield launches
        finally:
            torch._C._set_deterministic_algorithms(False)
            scope.restore()


def _remember_types(patch):
    """The interpreter spends half its time working out the same few types again."""
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type, broadcast = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value
    types, tensors, numpy_types = {}, {}, {}

    def init_type(self, element, shape):
        if (key := (element.name, *map(int, shape))) not in types:
            make_type(self, element, shape)
            types[key] = vars(self)
        vars(self).update(types[key])

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def to_numpy(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def matched(semantic, a, b):
        is_alike = a.type.is_block() == b.type.is_block()
        is_alike &= a.handle.data.shape == b.handle.data.shape
        return (a, b) if is_alike else broadcast(semantic, a, b)

    patch.setattr(tl.block_type, "__init__", init_type)
    patch.setattr(tl.tensor, "__init__", init_tensor)
    patch.setattr(interpreter, "_get_np_dtype", to_numpy)
    patch.setattr(TritonSemantic, "broadcast_impl_value", matched)


class _Access(NamedTuple):
    program: tuple
    tensor: int
    addresses: np.ndarray
    writes: bool


def _assert_no_race(accesses):
    written, numbers = {each.tensor for each in accesses if each.writes}, {}
    if accesses := [each for each in accesses if each.tensor in written]:
        sizes = [len(each.addresses) for each in accesses]
        programs = np.repeat([numbers.setdefault(a.program, len(numbers)) for a in accesses], sizes)
        writes = np.repeat([each.writes for each in accesses], sizes)
        addresses = np.concatenate([each.addresses for each in accesses])
        distinct, places = np.unique(addresses, return_inverse=True)
        writers = np.full(len(distinct), -1)
        writers[places[writes]] = programs[writes]
        assert ((writers[places] == programs) | (writers[places] < 0)).all(), "programs race"


class Compiled(NamedTuple):
    name: str
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int

    @property
    def uses_tensor_cores(self):
        return "mma.sync" in self.ptx or "wgmma.mma_async" in self.ptx


class Variant(NamedTuple):
    """A kernel, for arguments of some types, constants and alignments."""

    name: str
    compile: Callable[[], Compiled]


@contextmanager
def variants_for(capability):
    """A launch runs nothing, so its arguments may be `meta` tensors.

    Yields a list that gets each `Variant` which Triton would now compile for such a card.
    """
    variants, seen, card, compile_ = [], set(), object(), JITFunction._do_compile
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def put_off(kernel, key, *rest):
        if (name := kernel.__name__, key) not in seen:
            seen.add((name, key))
            variants.append(Variant(name, lambda: _inspected(compile_(kernel, key, *rest))))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(JITFunction, "_do_compile", put_off)
        yield variants


def _inspected(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(binary.name, binary.asm["ptx"], binary.metadata.shared, registers, stack)


def _extent(tensor):
    """In bytes, from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _converted(data, source, target, rounding):
    """The interpreter holds bfloat16 as uint16."""
    if source == tl.bfloat16:
        data = (data.astype(np.uint32) << 16).view(np.float32)
    if target == tl.bfloat16:
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
    return data.astype(interpreter._get_np_dtype(target))


def _dot(builder, a, b, total, *_):
    """As tensor cores do: 16 exact products at a time join the sum, which is then rounded."""
    a, b = (_converted(each.data, each.dtype.scalar, tl.float64, None) for each in (a, b))
    sums = total.data
    for at in range(0, a.shape[-1], 16):
        sums = (sums + a[..., at : at + 16] @ b[..., at : at + 16, :]).astype(sums.dtype)
    return TensorHandle(sums, total.dtype.scalar)
