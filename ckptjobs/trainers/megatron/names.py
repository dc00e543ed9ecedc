"""Megatron spells one tensor in many ways. This module goes between those and one canonical name:

- Layers have global numbers, and no wrapper prefix: `decoder.layers.7.`, `mtp.layers.0.transformer_layer.`.
- Norms have the names of Megatron's local layers, never `linear_qkv.layer_norm_weight` or the like.
- A layer's routed experts are stacked on axis 0 of `mlp.experts.linear_fc1.weight` and its siblings.
- `linear_fc1` is all gate rows, then all up rows.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptjobs.core.errors import Corrupt, Refusal, some
from ckptjobs.core.lazy import Lazy, join, stack
from ckptjobs.core.sources import RESTORE
from ckptjobs.core.values import same_bits

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
EXPERTS = "mlp.experts."
EXTRA_STATE = "_extra_state"
LANGUAGE_MODEL = "language_model."
TOWERS = ("vision_model.", "model.visual.")

LAYER = re.compile(r"(decoder|mtp)\.layers\.([0-9]{1,6})\.(.+)")
_WRAPPERS = re.compile(r"(?:module\.)*(?:language_model\.)?")
_EXPERT = re.compile(
    r"(.*mlp\.experts\.)(?:(?:local_)?experts\.)?(?:([0-9]{1,6})\.)?(linear_fc[12]\.(?:weight|bias))([0-9]{1,6})?"
)
_NORM_HOSTS = {
    "input_layernorm": "self_attention.linear_qkv",
    "pre_mlp_layernorm": "mlp.linear_fc1",
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
}
_NORM = re.compile(rf"((?:decoder|mtp)\.layers\.[0-9]+\.(?:transformer_layer\.)?)({'|'.join(_NORM_HOSTS)})\.(\w+)")


@dataclass(frozen=True)
class Spelling:
    engine: bool = True
    """Transformer Engine's layers, not Megatron's local ones."""
    grouped: bool = True
    """Experts are one grouped module, not a list of modules."""
    numbered: bool = False
    """In torch_dist each layer has its own keys, even if all layers are alike."""
    prefix: str = ""
    """What stands before the language model's names."""
    mtp_layer: str = "transformer_layer"

    def prefixed(self, name: str) -> str:
        return name if name.startswith(TOWERS) else self.prefix + name


def prefix_of(names: Iterable[str]) -> str:
    return LANGUAGE_MODEL if any(LANGUAGE_MODEL + EMBEDDING in name for name in names) else ""


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name, 1)


def alike(parts: Sequence[Lazy], name: str, where: Path, axes: int = 0) -> Sequence[Lazy]:
    """The parts of one tensor, refused unless they agree in dtype and shape, and have at least so many axes."""
    if len({(part.dtype, part.shape) for part in parts}) > 1 or parts[0].ndim < axes:
        raise Refusal(
            where, f"the parts of {name} do not fit together: {some(dict.fromkeys(map(repr, parts)))}", RESTORE
        )
    return parts


def put(tensors: dict[str, Lazy], name: str, tensor: Lazy, where: Path) -> None:
    """Add a tensor that may be there already, as a copy."""
    if not same_bits(tensors.setdefault(name, tensor), tensor):
        raise Corrupt(where, f"it holds two copies of {name}, and they differ", RESTORE)


def canonical(saved: Iterable[tuple[str, Lazy]], where: Path) -> dict[str, Lazy]:
    """Rename unwrapped tensors, join GLU halves and stack experts. Layers keep their numbers."""
    tensors: dict[str, Lazy] = {}
    experts: dict[str, dict[int, Lazy]] = {}
    for name, tensor in _with_halves_joined(dict(saved), where).items():
        name = name.replace(".mtp_model_layer.", ".transformer_layer.")
        if ".layer_norm_" in name and LAYER.fullmatch(name):
            for norm, host in _NORM_HOSTS.items():
                name = name.replace(f".{host}.layer_norm_", f".{norm}.")
        elif expert := _EXPERT.fullmatch(name):
            name = expert[1] + expert[3]
            if number := expert[2] or expert[4]:
                experts.setdefault(name, {})[int(number)] = tensor
                continue
        put(tensors, name, tensor, where)
    for name, found in experts.items():
        if missing := [number for number in range(len(found)) if number not in found]:
            raise Refusal(where, f"{name} lacks expert {some(missing)}", RESTORE)
        put(tensors, name, stack(alike([found[number] for number in range(len(found))], name, where)), where)
    return tensors


def _with_halves_joined(tensors: dict[str, Lazy], where: Path) -> dict[str, Lazy]:
    for gate in [name for name in tensors if name.endswith("_w") and ".linear_fc1." in name]:
        name = gate.removesuffix("_w")
        if name + "_v" not in tensors:
            raise Refusal(where, f"it holds {gate}, but not {name}_v", RESTORE)
        axis = -1 if ".bias" in name else -2
        halves = alike([tensors.pop(gate), tensors.pop(name + "_v")], name, where, -axis)
        put(tensors, name, join(halves, axis), where)
    return tensors


def engine_name(name: str, names: Collection[str]) -> str:
    """Transformer Engine keeps a norm inside the linear layer that follows it, where there is one."""
    norm = _NORM.fullmatch(name)
    if norm and f"{norm[1]}{_NORM_HOSTS[norm[2]]}.weight" in names:
        return f"{norm[1]}{_NORM_HOSTS[norm[2]]}.layer_norm_{norm[3]}"
    return name


def local_dist_name(name: str, names: Collection[str]) -> str:
    """In torch_dist, local layers move their two main norms whatever follows, and with latent attention none."""
    norm = _NORM.fullmatch(name)
    if norm and "." not in norm[2] and f"{norm[1]}self_attention.linear_kv_up_proj.weight" not in names:
        return f"{norm[1]}{_NORM_HOSTS[norm[2]]}.layer_norm_{norm[3]}"
    return name


def stateful_modules(names: Iterable[str], engine: bool) -> list[str]:
    """The modules whose `_extra_state` Megatron asks for when it loads."""
    found: dict[str, None] = {}
    for name in names:
        module, _, kind = name.rpartition(".")
        if not kind.startswith("weight") or name.startswith(TOWERS) or ".linear_attn." in name:
            continue
        last = module.rpartition(".")[2]
        if last.startswith("linear_") or last == "eh_proj":
            found[module] = None
        if engine and last == "linear_proj":
            found[module.removesuffix(last) + "core_attention"] = None
        if engine and (last.endswith("norm") or last in ("wq_b", "wk", "weights_proj")):
            found[module] = None
    return list(found)


def layer_count(names: Iterable[str], stack_name: str = "decoder") -> int:
    """One more than the highest layer number."""
    layers = filter(None, map(LAYER.fullmatch, names))
    return max((int(layer[2]) + 1 for layer in layers if layer[1] == stack_name), default=0)
