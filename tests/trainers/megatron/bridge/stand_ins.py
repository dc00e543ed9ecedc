"""What Megatron-Bridge imports and a machine without a GPU lacks. Call `install` before importing Megatron.

Megatron's own wrappers around Transformer Engine still decide each key, shape and cut. The classes under them only
hold parameters, as Transformer Engine's do, and compute nothing.
"""

import importlib
import importlib.util
import sys
import types
import typing
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
import typing_extensions
from torch import nn


def _parameter(*shape, dtype, axis=None):
    parameter = nn.Parameter(torch.zeros(shape, dtype=dtype))
    if axis is not None:
        vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
    return parameter


class _WithExtraState(nn.Module):
    fp8 = fp8_calibration = False
    fp8_meta: typing.ClassVar = {"fp8_checkpoint": False}

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def init_fp8_metadata(self, **_):
        pass

    def set_extra_state(self, state):
        pass


class RMSNorm(_WithExtraState):
    def __init__(self, normalized_shape=None, eps=None, *, hidden_size=None, params_dtype=None, **_):
        super().__init__()
        self.eps = eps
        self.weight = _parameter(normalized_shape or hidden_size, dtype=params_dtype)


class LayerNorm(RMSNorm):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.bias = nn.Parameter(torch.zeros_like(self.weight))


class Linear(_WithExtraState):
    def __init__(self, in_features, out_features, *, bias, parallel_mode, tp_size, params_dtype, **rest):
        super().__init__()
        self.use_bias, self.parallel_mode, self.tp_size = bias, parallel_mode, tp_size
        self.sequence_parallel = False
        axis = {"column": 0, "row": 1}.get(parallel_mode)
        shape = [out_features, in_features]
        if axis is not None:
            shape[axis] //= tp_size
        self.out_features, self.in_features = shape
        self.add_norm(params_dtype, rest)
        for suffix in self.suffixes(rest):
            setattr(self, f"weight{suffix}", _parameter(*shape, dtype=params_dtype, axis=axis))
            own_bias = _parameter(shape[0], dtype=params_dtype, axis=0 if axis == 0 else None)
            setattr(self, f"bias{suffix}", own_bias if bias else torch.empty(0))

    def add_norm(self, dtype, options):
        pass

    def suffixes(self, options):
        return [""]


class LayerNormLinear(Linear):
    def add_norm(self, dtype, options):
        self.layer_norm_weight = _parameter(self.in_features, dtype=dtype)
        has_bias = options["normalization"] == "LayerNorm"
        self.layer_norm_bias = _parameter(self.in_features, dtype=dtype) if has_bias else None


class GroupedLinear(Linear):
    def suffixes(self, options):
        self.num_gemms = options["num_gemms"]
        return range(self.num_gemms)


class DotProductAttention(_WithExtraState):
    cp_group = None

    def __init__(self, num_attention_heads, *, tp_size, softmax_type="vanilla", **_):
        super().__init__()
        has_sinks = softmax_type == "learnable"
        self.softmax_offset = _parameter(num_attention_heads // tp_size, dtype=torch.float32) if has_sinks else None


class GatedNorm(nn.Module):
    def __init__(self, size, *, dtype=None, **_):
        super().__init__()
        self.weight = _parameter(size, dtype=dtype)


_REAL = {
    "transformer_engine": {"__version__": "2.8.0"},
    "transformer_engine.pytorch": {
        kind.__name__: kind
        for kind in (RMSNorm, LayerNorm, Linear, LayerNormLinear, GroupedLinear, DotProductAttention)
    },
    "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": GatedNorm},
}
_HOLLOW = ("transformer_engine", "mamba_ssm", "fla", "modelopt")
"""Their other names are empty classes."""
_MOCKED = ("transformer_engine_torch", "triton", "datasets")
_ABSENT = {"attention", "permutation", "cpu_offload", "cpu_offload_v1", "cross_entropy", "cpp_extensions"}
_ABSENT |= {"optimizers", "ep", "distributed_weight", "BatchedLinear"}
"""Parts of Transformer Engine without which Megatron takes a plain path of its own."""
_NO_FIELDS = types.SimpleNamespace(__dataclass_fields__={})
_SUBMODULES = ("pytorch", "common", "recipe", "distributed", "ops", "module", "fp8", "quantization")


class _Hollow(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or name in _ABSENT:
            raise AttributeError(name)
        if name in _SUBMODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        if name == "FP8GlobalStateManager":
            return MagicMock(**{"is_fp8_enabled.return_value": False}, FP8_AUTOCAST_DEPTH=0)
        setattr(self, name, type(name, (), {"__init__": lambda *args, **kwargs: None}))
        return getattr(self, name)


class _Finder:
    def find_spec(self, name, *_):
        package, *rest = name.split(".")
        wanted = package in _MOCKED or (package in _HOLLOW and name.islower() and _ABSENT.isdisjoint(rest))
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        if spec.name.split(".")[0] in _MOCKED:
            return MagicMock(__spec__=spec, __path__=[], __version__="3.5.0", CUDAOptions=_NO_FIELDS)
        return _Hollow(spec.name)

    def exec_module(self, module):
        vars(module).update(_REAL.get(module.__spec__.name, {}))


def _without_running_init(name):
    """These packages' `__init__` would import every model, and a dozen large libraries with them."""
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, module)


def install():
    """torch and transformers look for triton as they are imported, so they come first."""
    import torch._dynamo
    import torch._inductor.utils
    import transformers.modeling_utils  # noqa: F401

    torch.utils._triton.has_triton_package()
    typing.override = typing_extensions.override  # megatron-core 0.21 is for Python 3.12
    sys.meta_path.append(_Finder())
    moe_layer = importlib.import_module("megatron.core.transformer.moe.moe_layer")
    moe_layer.te_checkpoint = None  # Bridge 0.6.2 imports it from there
    _without_running_init("megatron.bridge")
    _without_running_init("megatron.bridge.models")
