"""From a `quantization_config` to the formats that a checkpoint's matrices may have.

A config's lists of modules are not read. Tools name modules in several ways, and a matrix's own
tensors show whether it is quantised, and in which of the config's formats.
"""

from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field, ValidationError

from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.files import Fields
from umbel.checkpoints.quantisation.awq import Awq
from umbel.checkpoints.quantisation.compressed import Compressed
from umbel.checkpoints.quantisation.fp8 import Fp8
from umbel.checkpoints.quantisation.gptq import Gptq
from umbel.checkpoints.quantisation.groups import ScaleTile
from umbel.checkpoints.quantisation.mxfp4 import Mxfp4
from umbel.checkpoints.quantisation.parts import Format
from umbel.errors import CheckpointError

_InputsPerScale = Annotated[int, Field(ge=-1, le=2**24)]  # -1 is the whole row
_COMPRESSIONS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"


def formats_of(settings: object, origin: Path) -> list[Format]:
    """Refuses what Umbel cannot read."""
    try:
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        _check("quant_method", str(method).lower() if method else None, *_METHODS)
        return _METHODS[str(method).lower()].model_validate(settings).formats()
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].lower()}"
    except ValueError as error:
        reason = str(error)
    raise CheckpointError(
        f"Umbel cannot run the quantization_config of {origin}: {reason}. Use the original model, "
        "or one that is quantised in another way."
    )


def _check(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = ", ".join(str(each) for each in supported if each is not None)
        raise ValueError(f"{name} is {value!r:.80}, and Umbel reads only {choices}")


def _check_unused(**settings: object) -> None:
    for name, value in settings.items():
        if value:
            raise ValueError(f"it has {name}, which Umbel does not implement")


class _MethodConfig(Fields):
    @abstractmethod
    def formats(self) -> list[Format]: ...


class _Mxfp4Config(_MethodConfig):
    def formats(self) -> list[Format]:
        return [Mxfp4()]


class _AwqConfig(_MethodConfig):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _InputsPerScale = Field(
        128, validation_alias=AliasChoices("group_size", "q_group_size")
    )
    version: str = Field("gemm", validation_alias=AliasChoices("version", "format"))
    backend: str | None = None

    def formats(self) -> list[Format]:
        _check("bits", self.bits, 4)
        _check("version", self.version.lower(), "gemm")
        _check_unused(**{"the packing of llm-awq": self.backend == "llm-awq"})
        return [Awq(max(self.group_size, 0) or None)]


class _GptqModule(Fields):
    bits: int = 4
    group_size: _InputsPerScale = -1
    sym: bool = False  # if it is not stated, nothing is checked
    desc_act: bool = False


class _GptqConfig(_MethodConfig, _GptqModule):
    checkpoint_format: str = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: bool = False
    pack_dtype: str | None = None
    adapter: Any = None
    dynamic: dict[str, _GptqModule | None] | None = None  # changes, by a pattern for modules

    def formats(self) -> list[Format]:
        _check("checkpoint_format", self.checkpoint_format.lower(), "gptq", "gptq_v2")
        _check("pack_dtype", self.pack_dtype, "int32", None)
        _check_unused(is_marlin_format=self.is_marlin_format, adapter=self.adapter)
        changes = filter(None, (self.dynamic or {}).values())
        others = (self.model_copy(update=each.model_dump(exclude_unset=True)) for each in changes)
        return [each._format() for each in (self, *others)]

    def _format(self) -> Gptq:
        _check("bits", self.bits, 2, 3, 4, 8)
        version = 2 if self.checkpoint_format.lower() == "gptq_v2" else 1
        return Gptq(self.bits, max(self.group_size, 0) or None, self.sym, self.desc_act, version)


class _Fp8Config(_MethodConfig):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"

    def formats(self) -> list[Format]:
        _check("fmt", self.fmt, "e4m3")
        _check("expert_dtype", self.expert_dtype, "fp8")
        return [Fp8(ScaleTile(*self.weight_block_size or ()))]


class _FbgemmFp8Config(_MethodConfig):
    def formats(self) -> list[Format]:
        return [Fp8(ScaleTile(outputs=1))]


class _WeightScheme(Fields):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: _InputsPerScale | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def format(self) -> Format:
        _check("type", self.type, "int", "float")
        if self.type == "float":
            _check("num_bits of floats", self.num_bits, 8)
            _check("symmetric for floats", self.symmetric, True)
            return Fp8(self._tile())
        _check("num_bits", self.num_bits, *range(2, 9))
        shuffled = self.actorder in (True, "group", "dynamic")
        return Compressed(self.num_bits, self._tile(), self.symmetric, shuffled)

    def _tile(self) -> ScaleTile:
        size = max(self.group_size or 0, 0) or None
        strategy = self.strategy or ("group" if self.group_size else "tensor")
        blocks = ScaleTile(*self.block_structure or ())
        tiles = {
            "tensor": ScaleTile(),
            "channel": ScaleTile(1),
            "group": ScaleTile(1, size),
            "block": blocks,
        }
        _check("strategy", strategy, *tiles)
        return tiles[strategy]


class _ConfigGroup(Fields):
    weights: _WeightScheme | None = None
    format: str | None = None


class _Sparsity(Fields):
    format: str = "dense"  # which is zeros among the other weights


class _CompressedTensorsConfig(_MethodConfig):
    format: str = "dense"
    config_groups: dict[str, _ConfigGroup] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Any = None
    moe_sparsity_config: Any = None

    def formats(self) -> list[Format]:
        _check(
            "the format of sparsity_config", (self.sparsity_config or _Sparsity()).format, "dense"
        )
        _check_unused(
            transform_config=self.transform_config, moe_sparsity_config=self.moe_sparsity_config
        )
        formats = []
        for group in (self.config_groups or {}).values():
            if group.weights:
                if (name := group.format or self.format) != "mixed-precision":
                    _check("format", name, *_COMPRESSIONS)
                formats.append(group.weights.format())
        return formats


_METHODS: dict[str, type[_MethodConfig]] = {
    "awq": _AwqConfig,
    "compressed-tensors": _CompressedTensorsConfig,
    "fbgemm_fp8": _FbgemmFp8Config,
    "fp8": _Fp8Config,
    "gptq": _GptqConfig,
    "mxfp4": _Mxfp4Config,
}
