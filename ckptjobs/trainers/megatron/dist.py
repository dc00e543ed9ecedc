"""Reading the formats that are DCP underneath: torch_dist, and fsdp_dtensor with its kin torch_dcp."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.formats import dcp, torch_file
from ckptjobs.models.family import Family
from ckptjobs.models.model import MOST_LAYERS
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, read_json
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.megatron import names, run_config, window_stacks
from ckptjobs.trainers.megatron.checkpoint import MegatronFiles, Skip, args_in, degrees_in

BACKENDS = "metadata.json"
COMMON = "common.pt"
_COMMON_OBJECT = "common_state/shard_0_1"

_OPTIMIZER = re.compile(r"(chained_[0-9]+\.)*optimizer[./]")
_TRAINER = re.compile(r"(rng_state|rerun_state_machine|common_state|opt_param_scheduler)")
_MODULE = re.compile(r"(model\.(?!visual\.)|module\.)+")


class Distributed(MegatronFiles):
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.format = "torch_dist" if storage.exists(folder / BACKENDS) else "fsdp_dtensor"
        backends = read_json(folder / BACKENDS) if self.format == "torch_dist" else {}
        backend = backends.get("sharded_backend", "torch_dist")
        if backend != "torch_dist":
            fix = "Load it in the Megatron that saved it, and save it with --ckpt-format torch_dist."
            raise Refusal(folder / BACKENDS, f"its backend is {backend!s:.50}, which we cannot read", fix)
        self.stored = dcp.Contents(folder)
        self._keys = self._model_keys()
        self.common = self._common(promised="common_backend" in backends)
        self.args = args_in(self.common) or run_config.args_beside(folder)
        self.degrees = degrees_in(self.args, folder)

    def _model_keys(self) -> dict[str, str]:
        """The key of each of the model's tensors -> its name."""
        stored = self.stored
        if self.format == "torch_dist":
            return {key: key for key in stored if not (_OPTIMIZER.match(key) or _TRAINER.match(key))}
        if names.EMBEDDING in stored or names.LANGUAGE_MODEL + names.EMBEDDING in stored:
            raise Refusal(self.folder, f"it has no {BACKENDS}, so this torch_dist save did not finish", RESTORE)
        keys = {key: _MODULE.sub("", key, 1) for key in stored if _MODULE.match(key)}
        if not any(key.endswith(names.EMBEDDING) for key in keys):
            raise Refusal(self.folder, "this DCP folder holds no model under Megatron's names", "Try fsdp-to-hf.")
        return keys

    def _common(self, promised: bool) -> dict[str, Any]:
        stored = self.stored
        if self.format != "torch_dist":
            return {
                key: stored.load(key) for key in ("args", "checkpoint_version", "iteration") if key in stored.objects
            }
        if storage.exists(self.folder / COMMON) or (promised and _COMMON_OBJECT not in stored.objects):
            common = torch_file.read(self.folder / COMMON).tree
        else:
            listed = stored.load(_COMMON_OBJECT) if _COMMON_OBJECT in stored.objects else {}
            common = listed[0] if isinstance(listed, list) and listed else listed
        if not isinstance(common, dict):
            raise Refusal(self.folder, "its common state is not a dict", RESTORE)
        return common

    def optimizer_bytes(self) -> int:
        stored = self.stored
        tensors = sum(stored.header(key).nbytes for key in filter(_OPTIMIZER.match, stored))
        return tensors + sum(len(stored.raw(key)) for key in filter(_OPTIMIZER.match, stored.objects))

    def saved_names(self) -> list[str]:
        return list(self._keys)

    def spelling(self) -> names.Spelling:
        transformer_engine = self.args.get("transformer_impl") != "local"
        numbered = self.format == "torch_dist" and any(
            names.unwrapped(key).startswith(f"{names.DECODER}0.") for key in self._keys
        )
        grouped = transformer_engine and self.args.get("moe_grouped_gemm") is not False
        return names.Spelling(transformer_engine, grouped, numbered, names.prefix_of(self._keys))

    def _weights(self, skip: Skip, family: Family | None, args: Mapping[str, Any]) -> dict[str, Lazy]:
        if self.format != "torch_dist":
            self._require_plain_modules()
        tensors = self.canonical(self.stored, args)
        return {name: tensor for name, tensor in tensors.items() if not skip(name)}

    def canonical(self, by_key: Mapping[str, Lazy], args: Mapping[str, Any] | None = None) -> dict[str, Lazy]:
        """Whichever of the model's keys `by_key` has, under the canonical names."""
        return names.canonical(self._layer_by_layer(by_key, args or self.args), self.folder)

    def _require_plain_modules(self) -> None:
        """These formats save each module's own names and rows, which not every kind of parallelism leaves whole."""
        fix = "Save it with --ckpt-format torch_dist."
        if self.degrees and self.degrees.pp > 1:
            raise Refusal(self.folder, "its pipeline stages saved their layers under the same names", fix)
        if self.degrees and self.degrees.tp > 1 and not any(key.endswith("_w") for key in self._keys):
            raise Refusal(self.folder, "linear_fc1 was saved in one piece, with its TP ranks' rows mixed", fix)

    def _layer_by_layer(self, by_key: Mapping[str, Lazy], args: Mapping[str, Any]) -> Iterator[tuple[str, Lazy]]:
        room = limits.TENSORS
        for key, name in self._keys.items():
            if names.EXTRA_STATE in key or key not in by_key:
                continue
            name, tensor = names.unwrapped(name), by_key[key]
            around = names.unnumbered(name)
            if not around:
                yield window_stacks.plain(name), tensor
                continue
            if not tensor.ndim or tensor.shape[0] > min(MOST_LAYERS, room):
                raise Refusal(self.folder, f"{key} is {tensor}, not a stack of up to {MOST_LAYERS} layers", RESTORE)
            room -= tensor.shape[0]
            for index, layer in enumerate(self._layers_under(key, tensor.shape[0], args)):
                yield f"{around[0]}{layer}.{window_stacks.plain(around[1])}", tensor.select(index)

    def _layers_under(self, key: str, count: int, args: Mapping[str, Any]) -> Sequence[int]:
        if window_stacks.plain(key) == key:
            return range(count)
        layers = window_stacks.layers_under(key, window_stacks.window_layers(args, self.folder))
        if len(layers) != count:
            cause = f"{key} stacks {count} layers, but the model has {len(layers)} of that kind"
            raise Refusal(self.folder, cause, "Use the config of the model that was trained.")
        return layers
