"""`Ops` on the Triton kernels.

Blocks ask for one small operation at a time, and a launch costs more than most of them. So norms,
sums, factors and rotary are put off until a product or attention needs the result, and then run
together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from umbel.backends.cuda.kernels import activations, attention, experts, norms, products, rotary
from umbel.backends.cuda.kernels.norms import Scaling
from umbel.backends.cuda.kernels.products import Affine, Tiling
from umbel.backends.cuda.kernels.rotary import Heads, Turns
from umbel.backends.cuda.planner import PassFields
from umbel.backends.pytorch.recurrent import RecurrentOps, Scan
from umbel.backends.pytorch.weights import DeviceWeights
from umbel.model.ops import (
    Activation,
    AttentionSpec,
    ConvSpec,
    DeltaSpec,
    ExpertsSpec,
    KVSpec,
    Linear,
    Norm,
    Parameter,
    Rotary,
    StateSpec,
)


@dataclass(eq=False)
class Deferred:
    """residual + factor * norm(x)"""

    x: "Lazy"
    norm: Norm | None = None
    factor: float = 1.0
    residual: torch.Tensor | None = None
    # Once it is computed: in float32, and in the weights' dtype.
    wide: torch.Tensor | None = field(default=None, init=False)
    narrow: torch.Tensor | None = field(default=None, init=False)

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    @property
    def is_only_a_norm(self) -> bool:
        return self.factor == 1 and self.residual is None


@dataclass(eq=False)
class Turned:
    """Queries or keys, which only `store` and `attention` take."""

    x: "Lazy"
    rotary: Rotary

    @property
    def shape(self) -> torch.Size:
        return self.x.shape


Lazy: TypeAlias = torch.Tensor | Deferred | Turned


class Launch(NamedTuple):
    """How kernels are spread over the card, which should change no bit."""

    tilings: Sequence[Tiling]
    programs: int  # that share attention's jobs
    most_parts: int


class TritonOps:
    """For one forward pass. The residual stream and the products' results are float32."""

    def __init__(
        self,
        weights: DeviceWeights,
        caches: Mapping[KVSpec | StateSpec, torch.Tensor],
        fields: PassFields[torch.Tensor],
        launch: Launch,
        scan: Scan | None = None,
    ) -> None:
        self._weights, self._tensors, self._caches = weights, weights.tensors, caches
        self._fields, self._launch = fields, launch
        self._recurrent = RecurrentOps(weights.tensors, caches, scan)
        self._turns: dict[Rotary, Turns] = {}  # which layers share
        self._unstored: tuple[Lazy, Lazy, KVSpec] | None = None

    def computed(self, x: Lazy) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return x
        assert isinstance(x, Deferred)
        if x.wide is None:
            x.wide, x.narrow = self._run(x, None)
        return x.wide

    def finish(self) -> None:
        """Stores the keys that no attention has followed, as an encoder's last are."""
        if self._unstored:
            self._place(None, self._unstored[2])

    def embed_tokens(self, table: Parameter) -> Lazy:
        return self._tensors[table.name].index_select(0, self._fields.tokens).float()

    def embed_positions(self, table: Parameter) -> Lazy:
        return self._tensors[table.name].index_select(0, self._fields.positions)

    def norm(self, x: Lazy, norm: Norm) -> Lazy:
        return Deferred(x, norm)

    def linear(self, x: Lazy, linear: Linear, residual: Lazy | None = None) -> Lazy:
        (affine,) = self._affines(linear)
        x = self._operand(x, affine)
        added = None if residual is None else self.computed(residual)
        return products.product(x, affine, residual=added, tilings=self._launch.tilings)

    def linears(self, x: Lazy, linear: Linear) -> Sequence[Lazy]:
        results = [
            products.product(self._operand(x, affine), affine, tilings=self._launch.tilings)
            for affine in self._affines(linear)
        ]
        is_fused = len(results) < len(linear.sizes)
        return results[0].split_with_sizes(linear.sizes, dim=1) if is_fused else results

    def activate(self, x: Lazy, linear: Linear, kind: Activation, *, wide: bool = False) -> Lazy:
        affines = self._affines(linear)
        if len(affines) < len(linear.sizes):
            (weight, bias), sizes = affines[0], linear.sizes
            biases = [None] * 2 if bias is None else bias.split_with_sizes(sizes)
            affines = list(map(Affine, weight.split_with_sizes(sizes), biases))
        *gates, up = affines
        return products.product(
            self._operand(x, up),
            up,
            gate=gates[0] if gates else None,
            activation=kind,
            dtype=self._weights.wide_dtype if wide else self._weights.dtype,
            tilings=self._launch.tilings,
        )

    def rotary(self, x: Lazy, rotary: Rotary, head_size: int) -> Lazy:
        return Turned(x, rotary)

    def store(self, k: Lazy, v: Lazy, cache: KVSpec) -> None:
        self.finish()
        self._unstored = k, v, cache

    def attention(self, q: Lazy, spec: AttentionSpec) -> Lazy:
        fields = self._fields
        return attention.attend(
            self._place(q, spec.cache),
            self._caches[spec.cache],
            fields.source if spec.sees == "source" else fields.own,
            fields.numbers,
            fields.positions,
            spec,
            self._optional(spec.bias),
            self._optional(spec.sinks),
            most_parts=self._launch.most_parts,
            programs=self._launch.programs,
        )

    def experts(self, x: Lazy, logits: Lazy, spec: ExpertsSpec) -> Lazy:
        biases = [*(spec.up_biases or (None, None)), spec.down_bias]
        gate, up, down = (
            Affine(self._tensors[weight.name], self._optional(bias))
            for weight, bias in zip([*spec.ups, spec.down], biases, strict=True)
        )
        scales, tilings = self._optional(spec.scales), self._launch.tilings
        groups, shares = experts.route(self.computed(logits), spec.top_k, spec.renormalise, scales)
        inner = products.product(
            self._operand(x, up),
            up,
            gate=gate,
            activation=spec.activation,
            groups=groups,
            dtype=down.weight.dtype,
            tilings=tilings,
        )
        return experts.mix(products.product(inner, down, groups=groups, tilings=tilings), shares)

    def convolve(self, x: Lazy, spec: ConvSpec) -> Lazy:
        return self._recurrent.convolve(self.computed(x), spec)

    def delta_rule(self, qkv: Lazy, a: Lazy, b: Lazy, spec: DeltaSpec) -> Lazy:
        qkv, a, b = map(self.computed, (qkv, a, b))
        return self._recurrent.delta_rule(qkv, a, b, spec)

    def add(self, a: Lazy, b: Lazy) -> Lazy:
        if isinstance(b, Deferred) and b.residual is None:
            return replace(b, residual=self.computed(a))
        return Deferred(b, residual=self.computed(a))

    def multiply(self, a: Lazy, b: Lazy, kind: Activation | None = None) -> Lazy:
        return activations.multiply(self.computed(a), self.computed(b), kind)

    def scale(self, x: Lazy, factor: float | Parameter) -> Lazy:
        if isinstance(factor, Parameter):
            return self.computed(x) * self._tensors[factor.name]
        if isinstance(x, Deferred) and x.is_only_a_norm:
            return replace(x, factor=factor)
        return Deferred(x, factor=factor)

    def cap(self, x: Lazy, limit: float) -> Lazy:
        return activations.cap(self.computed(x), limit)

    def split(self, x: Lazy, sizes: Sequence[int]) -> Sequence[Lazy]:
        return self.computed(x).split_with_sizes(list(sizes), dim=1)

    def select_rows(self, x: Lazy) -> Lazy:
        """A graph's shapes cannot depend on which rows need logits, so the runner picks them."""
        return x

    def _operand(self, x: Lazy, affine: Affine) -> torch.Tensor:
        """`x` in the dtype of the matrix."""
        if not isinstance(x, Deferred) or affine.weight.dtype != self._weights.dtype:
            return self.computed(x).to(affine.weight.dtype)
        if x.narrow is None:
            inner = x.x
            is_pair = x.is_only_a_norm and isinstance(inner, Deferred) and inner.wide is None
            if is_pair and isinstance(inner, Deferred) and _size(inner) == _size(x):
                inner.wide, x.narrow = self._run(inner, x.norm)
            else:
                x.wide, x.narrow = self._run(x, None)
        return x.narrow

    def _run(self, y: Deferred, then: Norm | None) -> tuple[torch.Tensor, torch.Tensor]:
        first, second, dtype = self._scaling(y.norm), self._scaling(then), self._weights.dtype
        return norms.norm(self.computed(y.x), _size(y), first, y.factor, y.residual, second, dtype)

    def _place(self, q: Lazy | None, cache: KVSpec) -> torch.Tensor:
        """Stores the keys and values that are waiting, and prepares the queries."""
        k, v, target = self._unstored or (None, None, cache)
        self._unstored = None
        kinds = {x.rotary if isinstance(x, Turned) else None for x in (q, k) if x is not None}
        assert target == cache
        (kind,) = kinds  # queries and keys are turned alike
        queries, keys, values = (None if x is None else self._heads(x, cache) for x in (q, k, v))
        turns = self._turns_of(kind) if kind else None
        return rotary.place(queries, keys, values, turns, self._caches[cache], self._fields.slots)

    def _heads(self, x: Lazy, cache: KVSpec) -> Heads:
        x = x.x if isinstance(x, Turned) else x
        if isinstance(x, Deferred) and x.is_only_a_norm and _size(x) == cache.head_size:
            kind, epsilon, gain, bias = self._scaling(x.norm)
            if kind == "rms" and bias is None:
                return Heads(self.computed(x.x), epsilon, gain)
        return Heads(self.computed(x))

    def _turns_of(self, kind: Rotary) -> Turns:
        if kind not in self._turns:
            frequencies = self._tensors[f"frequencies.{self._weights.rotaries.index(kind)}"]
            angles = self._fields.positions[:, None] * frequencies
            self._turns[kind] = Turns(angles.cos(), angles.sin(), float(kind.amplitude))
        return self._turns[kind]

    def _affines(self, linear: Linear) -> list[Affine]:
        """One, if its matrices are fused."""
        return [
            Affine(self._tensors[matrix], self._tensors[bias] if bias else None)
            for matrix, bias in self._weights.products[linear.name]
        ]

    def _scaling(self, norm: Norm | None) -> Scaling:
        if norm is None:
            return Scaling()
        gain, bias = self._optional(norm.gain), self._optional(norm.bias)
        return Scaling(norm.spec.kind, float(norm.spec.epsilon), gain, bias)

    def _optional(self, parameter: Parameter | None) -> torch.Tensor | None:
        return self._tensors[parameter.name] if parameter else None


def _size(x: Deferred) -> int:
    """Of the columns that are normed together."""
    return x.norm.size if x.norm else x.shape[1]
