"""Megatron spells one tensor in many ways. This module goes between those and one canonical name:

- Layers have global numbers, and no wrapper prefix: `decoder.layers.7.`, `mtp.layers.0.transformer_layer.`.
- Norms have the names of Megatron's local layers, never `linear_qkv.layer_norm_weight` or the like.
- A layer's routed experts are stacked on axis 0 of `mlp.experts.linear_fc1.weight` and its siblings.
- `linear_fc1` is all gate rows, then all up rows.
- A tensor that torch_dist saves in parts stays in them: `mixer.in_proj.weight.z`, `mixer.in_proj.weight.x`.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ckptjobs.core.errors import Corrupt, Refusal, some
from ckptjobs.models.outline import pattern_of
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.lazy import Lazy, join, stack
from ckptjobs.tensors.values import same_bits

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm."
HYBRID_FINAL_NORM = "decoder.final_norm."
EXPERTS = "mlp.experts."
EXTRA_STATE = "_extra_state"
LANGUAGE_MODEL = "language_model."
DECODER = "decoder.layers."
INPUTS = ("embedding.", "per_layer_")
"""The parts of the language model that stand before its layers."""
_LANGUAGE_MODEL_PARTS = (*INPUTS, "decoder.", "output_layer.", "mtp.")

LAYER = re.compile(r"(decoder|mtp)\.layers\.([0-9]{1,6})\.(.+)")
"""A tensor of one of the language model's layers."""
BESIDE_LAYER = re.compile(r"lightning_indexers\.([0-9]{1,6})\..+")
"""A tensor outside the language model that goes with one of its layers, under the layer's global number."""
_STACKS = r"(?:\w+\.)?decoder\.(?:layers|deepstack_merger_list)\."
STACK = re.compile(rf"({_STACKS})([0-9]{{1,6}})\.(.+)")
"""A tensor in a stack of layers that torch_dist may save as one: the language model's, or a tower's."""
_WRAPPERS = re.compile(r"(?:module\.)*((?:\w+\.)?language_model\.)?")
_UNNUMBERED = re.compile(rf"({_STACKS}|mtp\.layers\.)([^0-9].*)")
_EXPERT = re.compile(
    r"(.*mlp\.experts\.)(?:(?:local_)?experts\.)?(?:([0-9]{1,6})\.)?(linear_fc[12]\.(?:weight|bias))([0-9]{1,6})?"
)
_NORM_HOSTS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.in_proj": "input_layernorm",
    "mixer.in_proj": "norm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
}
"""Each linear layer in which Transformer Engine keeps the norm before it -> that norm."""
_WEIGHT = re.compile(r"(.*)\.weight[0-9]*(\.\w+)?")
_PLAIN_TORCH = re.compile(r"\.(linear|self)_attn\.|mixer\.norm\.")
_SLIMES_INDEXER = ("wq_b", "wk", "weights_proj")
"""These have state only as Transformer Engine's layers."""
_IN_LAYER = r"(.*layers\.[0-9]+\.(?:transformer_layer\.)?)"
_NORM = re.compile(rf"{_IN_LAYER}({'|'.join(_NORM_HOSTS.values())})\.(weight|bias)")
_HOSTED_NORM = re.compile(rf"{_IN_LAYER}({'|'.join(_NORM_HOSTS)})\.layer_norm_(weight|bias)")


@dataclass(frozen=True)
class Spelling:
    transformer_engine: bool = True
    """Transformer Engine's layers, not Megatron's local ones."""
    grouped: bool = True
    """Experts are one grouped module, not a list of modules."""
    numbered: bool = False
    """In torch_dist each layer has its own keys, even if all layers are alike."""
    prefix: str = ""
    """What stands before the language model's names."""
    mtp_layer: str = "transformer_layer"
    convolution: str = "conv1d_"
    """What stands before `weight` in Mamba's convolution. An older megatron-core has `conv1d.`."""

    def in_rank_file(self, name: str) -> str:
        name = name.replace(".transformer_layer.", f".{self.mtp_layer}.")
        return self.prefixed(name.replace("mixer.conv1d.", f"mixer.{self.convolution}"))

    def prefixed(self, name: str) -> str:
        return self.prefix + name if in_language_model(name) else name


def prefix_of(names: Iterable[str]) -> str:
    """What stands before the language model's names, such as `language_model.` in a model with towers."""
    embedding = next((name for name in names if name.endswith(EMBEDDING)), "")
    wrappers = _WRAPPERS.match(embedding)
    return (wrappers and wrappers[1]) or ""


def final_norm(names: Collection[str]) -> str:
    """A tensor of the last norm, or the usual one if there is none."""
    return next((name for name in names if name.startswith((FINAL_NORM, HYBRID_FINAL_NORM))), f"{FINAL_NORM}weight")


def is_routed(name: str) -> bool:
    """Whether each routed expert has its own. A norm that they all share is under `mlp.experts.` too."""
    return f"{EXPERTS}linear_fc" in name


def in_language_model(name: str) -> bool:
    return name.startswith(_LANGUAGE_MODEL_PARTS)


def unnumbered(name: str) -> tuple[str, str] | None:
    """For a key with a layer axis, such as `decoder.layers.mlp.linear_fc1.weight`, what stands around the number."""
    found = _UNNUMBERED.fullmatch(name)
    return (found[1], found[2]) if found else None


def patterns(saved: Iterable[str]) -> set[str]:
    """The canonical names that saved ones stand for, with `#` for each number."""
    found = set()
    for name in {pattern_of(name).replace("#", "0") for name in saved if EXTRA_STATE not in name}:
        name = re.sub(r"self_attention_(sliding|global)", "self_attention", unwrapped(name))
        around = unnumbered(name)
        if around:
            name = f"{around[0]}0.{around[1]}"
        name = re.sub(r"(linear_fc1\.\w+)_[wv]$", r"\1", name)
        name = re.sub(r"experts\.weight([12])$", r"experts.linear_fc\1.weight", name)
        found.add(pattern_of(_renamed(name)[0]))
    return found


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name, 1)


def alike(parts: Sequence[Lazy], name: str, where: Location, axes: int = 0) -> Sequence[Lazy]:
    """The parts of one tensor, refused unless they agree in dtype and shape, and have at least so many axes."""
    if len({(part.dtype, part.shape) for part in parts}) > 1 or parts[0].ndim < axes:
        kinds = dict.fromkeys(map(repr, parts))
        raise Refusal(where, f"the parts of {name} do not fit together: {some(kinds)}", RESTORE)
    return parts


def put(tensors: dict[str, Lazy], name: str, tensor: Lazy, where: Location) -> None:
    """Add a tensor that may be there already, as a copy."""
    if not same_bits(tensors.setdefault(name, tensor), tensor):
        raise Corrupt(where, f"it holds two copies of {name}, and they differ", RESTORE)


def _renamed(name: str) -> tuple[str, int | None]:
    """The canonical name, and the number of the expert if the tensor is one expert's."""
    if ".mtp_model_layer.layers." not in name:
        name = name.replace(".mtp_model_layer.", ".transformer_layer.")
    name = name.replace("mixer.conv1d_", "mixer.conv1d.")
    norm = _HOSTED_NORM.fullmatch(name) if ".layer_norm_" in name else None
    if norm:
        return f"{norm[1]}{_NORM_HOSTS[norm[2]]}.{norm[3]}", None
    expert = _EXPERT.fullmatch(name)
    if not expert:
        return name, None
    number = expert[2] or expert[4]
    return expert[1] + expert[3], int(number) if number else None


def canonical(saved: Iterable[tuple[str, Lazy]], where: Location) -> dict[str, Lazy]:
    """Rename unwrapped tensors, join GLU halves and stack experts. Layers keep their numbers."""
    tensors: dict[str, Lazy] = {}
    experts: dict[str, dict[int, Lazy]] = {}
    for saved_name, tensor in _with_halves_joined(dict(saved), where).items():
        name, expert = _renamed(saved_name)
        if expert is None:
            put(tensors, name, tensor, where)
        else:
            experts.setdefault(name, {})[expert] = tensor
    for name, found in experts.items():
        missing = [number for number in range(len(found)) if number not in found]
        if missing:
            raise Refusal(where, f"{name} lacks expert {some(missing)}", RESTORE)
        put(tensors, name, stack(alike([found[number] for number in range(len(found))], name, where)), where)
    return tensors


def _with_halves_joined(tensors: dict[str, Lazy], where: Location) -> dict[str, Lazy]:
    for gate in [name for name in tensors if name.endswith("_w") and ".linear_fc1." in name]:
        name = gate.removesuffix("_w")
        if name + "_v" not in tensors:
            raise Refusal(where, f"it holds {gate}, but not {name}_v", RESTORE)
        axes = 1 if ".bias" in name else 2
        halves = alike([tensors.pop(gate), tensors.pop(name + "_v")], name, where, axes)
        put(tensors, name, join(halves, -axes), where)
    return tensors


def _hosts(norm: re.Match[str]) -> list[str]:
    return [norm[1] + host for host, hosted in _NORM_HOSTS.items() if hosted == norm[2]]


def transformer_engine_name(name: str, names: Collection[str]) -> str:
    """Transformer Engine keeps a norm inside the linear layer that follows it, where there is one."""
    norm = _NORM.fullmatch(name)
    if not norm:
        return name
    for host in _hosts(norm):
        if f"{host}.weight" in names or f"{host}.weight.z" in names:
            return f"{host}.layer_norm_{norm[3]}"
    return name


def _local_dist_name(name: str, names: Collection[str]) -> str:
    """In torch_dist, local layers move their two main norms whatever follows, and with latent attention none."""
    norm = _NORM.fullmatch(name)
    if not norm or norm[2] not in ("input_layernorm", "pre_mlp_layernorm"):
        return name
    if f"{norm[1]}self_attention.linear_kv_up_proj.weight" in names:
        return name
    return f"{_hosts(norm)[0]}.layer_norm_{norm[3]}"


def dist_names(name: str, names: Collection[str]) -> list[str]:
    """A norm that local layers and Transformer Engine look for under different keys is saved under both."""
    if not (in_language_model(name) or STACK.fullmatch(name)):
        return [name]
    return list(dict.fromkeys((transformer_engine_name(name, names), _local_dist_name(name, names))))


def stateful_modules(names: Iterable[str], transformer_engine: bool) -> list[str]:
    """The modules whose `_extra_state` Megatron asks for when it loads."""
    found = []
    for name in names:
        weight = _WEIGHT.fullmatch(name)
        if not weight or _PLAIN_TORCH.search(name):
            continue
        module = weight[1]
        last = module.rpartition(".")[2]
        is_linear = last.startswith("linear_") or last.endswith("proj") or last == "output_layer"
        if is_linear and last not in _SLIMES_INDEXER:
            found.append(module)
        if transformer_engine and last == "linear_proj":
            found.append(module.removesuffix(last) + "core_attention")
        if transformer_engine and last == "index_qk_proj":
            found.append(module.removesuffix("indexer.index_qk_proj") + "core_attention.dense_core_attention")
        if transformer_engine and (last.endswith("norm") or last in _SLIMES_INDEXER):
            found.append(module)
    return list(dict.fromkeys(found))


def layer_count(names: Iterable[str], stack_name: str = "decoder") -> int:
    """One more than the highest layer number."""
    layers = filter(None, map(LAYER.fullmatch, names))
    return max((int(layer[2]) + 1 for layer in layers if layer[1] == stack_name), default=0)


def mtp_count(names: Collection[str]) -> int:
    """The number of multi-token-prediction layers, of which a model never has more than of others."""
    return min(layer_count(names, "mtp"), layer_count(names))
