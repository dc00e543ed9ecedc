"""Reading the legacy format (`--ckpt-format torch`): one `torch.save` file for each model-parallel rank."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, filterfalse, product, takewhile
from math import prod
from typing import Any

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Corrupt, Refusal, some
from ckptjobs.formats import torch_file
from ckptjobs.models.family import Family
from ckptjobs.models.training.state import Replica
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy, join
from ckptjobs.tensors.stored import Stored, row_strides
from ckptjobs.tensors.values import same_bits
from ckptjobs.trainers import rank_folders, tensor_parallel
from ckptjobs.trainers.megatron import names, run_config
from ckptjobs.trainers.megatron.checkpoint import Degrees, MegatronFiles, Skip, args_in, count_in, degrees_in
from ckptjobs.trainers.megatron.cuts import Cuts, row_axis
from ckptjobs.trainers.tensor_parallel import WHOLE, Cut

RANK_FOLDER = re.compile(r"mp_rank_[0-9]{2,5}(_[0-9]{3,5}){0,2}")
RANK_FILE = "model_optim_rng.pt"
OPTIMIZER_FILE = "distrib_optim.pt"
_LATENT_DOWN = re.compile(r".*\.linear_(q|kv)_down_proj\.weight")
OLD_EXPERTS = re.compile(r"(.*mlp\.)experts\.weight([12])")


def rank_folder(degrees: Degrees, stage: int, rank: int) -> str:
    """`rank` counts within a stage. The same ranks are numbered once for attention, and once more for experts."""
    name = f"mp_rank_{rank % degrees.tp:02d}"
    if degrees.pp > 1:
        name += f"_{stage:03d}"
    if degrees.ep > 1:
        name += f"_{rank // degrees.etp % degrees.ep:03d}"
    return name


class Legacy(MegatronFiles):
    format = "legacy"
    degrees: Degrees

    def __init__(self, folder: Location, listing: Sequence[str]) -> None:
        self.folder = folder
        self._trees: dict[str, dict[str, Any]] = {}
        self.replicas: dict[Lazy, Replica] = {}
        """The copies that reading the weights has met. It compared only their stored CRCs, where they have any."""
        present = sorted(filter(RANK_FOLDER.fullmatch, listing))
        self.common = self.tree(present[0])
        self.args = args_in(self.common) or run_config.args_beside(folder)
        self._first = {name: t for chunk in self.chunks(present[0]) for name, t in chunk.items()}
        degrees = degrees_in(self.args, folder) or self._degrees_of(present)
        has_experts = self.args.get("num_experts") or any(names.EXPERTS in name for name in self._first)
        if not has_experts and degrees.ep == 1:
            degrees = replace(degrees, etp=degrees.tp)
        if degrees.etp > degrees.tp:
            cause = f"saved at {degrees}, where ranks with different experts write one file"
            raise Refusal(folder, cause, "Save it with --ckpt-format torch_dist.")
        self.degrees = degrees
        ranks = range(max(degrees.tp, degrees.ep * degrees.etp))
        self.stages = [[rank_folder(degrees, stage, rank) for rank in ranks] for stage in range(degrees.pp)]
        self._require_files(present)
        overlapped(self.tree, self._ranks)

    def _degrees_of(self, present: Sequence[str]) -> Degrees:
        """Without `args`, a second number is an expert rank if the first file holds the model's end too."""
        numbers = [[int(number) for number in name.split("_")[2:]] for name in present]
        tp, *others = (max(column) + 1 for column in zip(*numbers, strict=False))
        first = set(map(names.unwrapped, self._first))
        if len(others) == 1 and names.final_norm(first) in first:
            others.insert(0, 1)
        pp, ep = [*others, 1, 1][:2]
        if tp * pp * ep > limits.RANKS:
            raise Refusal(self.folder, f"its folders number more than {limits.RANKS} ranks", RESTORE)
        return Degrees(tp, pp, ep, max(1, len(present) // (pp * ep)) if ep > 1 else tp)

    def _require_files(self, present: Sequence[str]) -> None:
        found = overlapped(storage.exists, map(self._path, self._ranks))
        missing = [f"{name}/{RANK_FILE}" for name, exists in zip(self._ranks, found, strict=True) if not exists]
        if missing:
            raise Refusal(self.folder, f"saved at {self.degrees}, but these are missing: {some(missing)}", RESTORE)
        degrees = self.degrees
        ranks = range(degrees.tp * degrees.ep * degrees.etp)
        possible = {rank_folder(degrees, stage, rank) for stage in range(degrees.pp) for rank in ranks[: limits.RANKS]}
        if others := sorted(set(present) - possible):
            cause = f"saved at {degrees}, but it also holds {some(others)}"
            raise Refusal(self.folder, cause, "Two saves are mixed here. Move away the folders of the older one.")

    def _path(self, rank: str) -> Location:
        return self.folder / rank / RANK_FILE

    def tree(self, rank: str) -> dict[str, Any]:
        if rank not in self._trees:
            tree = torch_file.read(self._path(rank)).tree
            if not isinstance(tree, dict) or not ("model" in tree or "model0" in tree):
                raise Refusal(self._path(rank), "it holds no `model`, so Megatron did not save it", RESTORE)
            self._trees[rank] = tree
        return self._trees[rank]

    def chunks(self, rank: str) -> list[dict[str, Lazy]]:
        """A rank's tensors for each turn of a virtual pipeline, as they are named in the file."""
        tree, path = self.tree(rank), self._path(rank)
        keys = ["model"] if "model" in tree else takewhile(tree.__contains__, map("model{}".format, count()))
        chunks = []
        for model in map(tree.__getitem__, keys):
            if not isinstance(model, dict) or not all(type(name) is str for name in model):
                raise Refusal(path, "its `model` is not a dict of tensors", RESTORE)
            if "language_model" in model:
                fix = "Convert it with Megatron's tools/checkpoint/convert.py --saver core first."
                raise Refusal(path, "it holds a `language_model` from before Megatron Core", fix)
            kept = {name: value for name, value in model.items() if value is not None and names.EXTRA_STATE not in name}
            if odd := [name for name, value in kept.items() if not isinstance(value, Lazy)]:
                raise Refusal(path, f"these are no plain tensors: {some(odd)}", "Save it as torch_dist.")
            chunks.append(kept)
        return chunks

    @cached_property
    def _ranks(self) -> list[str]:
        return sorted({rank for stage in self.stages for rank in stage})

    def optimizer_bytes(self) -> int:
        total = 0
        for rank in self._ranks:
            state = torch_file.leaves(self.tree(rank).get("optimizer"), self._path(rank))
            total += sum(value.nbytes for _, value in state if isinstance(value, Lazy))
            files = [name for name in storage.names(self.folder / rank) if name.endswith(OPTIMIZER_FILE)]
            total += sum(storage.size_under(self.folder / rank / name) for name in files)
        return total

    def saved_names(self) -> list[str]:
        return [name for stage in self.stages for chunk in self.chunks(stage[0]) for name in chunk]

    def spelling(self) -> names.Spelling:
        saved = self.saved_names()
        return names.Spelling(
            transformer_engine=any(".layer_norm_" in name for name in saved),
            grouped=any(".experts.linear_fc1." in name for name in saved),
            prefix=names.prefix_of(saved),
            mtp_layer="mtp_model_layer" if any(".mtp_model_layer." in name for name in saved) else "transformer_layer",
            convolution="conv1d." if any("mixer.conv1d." in name for name in saved) else "conv1d_",
        )

    def _require_one_save(self) -> None:
        first = self.common.get("iteration")
        for rank in self._ranks:
            other = self.tree(rank).get("iteration")
            if type(other) is int and type(first) is int and other != first:
                cause = f"it is from iteration {other}, but {self._ranks[0]} is from {first}"
                raise Refusal(self._path(rank), cause, RESTORE)
        args = {rank: args_in(self.tree(rank)) for rank in self._ranks}
        rank_folders.require_one_run(self.folder, args)
        rank_folders.require_own_places(self.folder, self.stages, args, self.degrees.tp)

    def _require_stages_in_order(self, chunks: Sequence[Mapping[str, Lazy]]) -> None:
        """Each chunk numbers its layers from 0, so only the model's two ends show the order."""
        held = [set(map(names.unwrapped, chunk)) for chunk in chunks]
        with_layers = [at for at, its in enumerate(held) if names.layer_count(its)] or [0]
        first = next((at for at, its in enumerate(held) if names.EMBEDDING in its), 0)
        last = next((at for at, its in enumerate(held) if names.final_norm(its) in its), len(held))
        if with_layers[0] < first or with_layers[-1] > last:
            cause = "its pipeline stages are out of order: layers are before the embeddings or after the last norm"
            raise Refusal(self.folder, cause, "Put each file back into the folder that it was saved in.")

    def _weights(self, skip: Skip, family: Family | None, args: Mapping[str, Any]) -> dict[str, Lazy]:
        self._require_one_save()
        chunks = {rank: self.chunks(rank) for rank in self._ranks}
        turns = set(map(len, chunks.values()))
        if len(turns) > 1:
            raise Refusal(self.folder, "its ranks hold different numbers of virtual pipeline stages", RESTORE)
        tensors: dict[str, Lazy] = {}
        before: Counter[str] = Counter()
        cuts = Cuts(names.patterns(self.saved_names()), family)
        pipeline = list(product(range(turns.pop()), self.stages))
        self._require_stages_in_order([chunks[stage[0]][turn] for turn, stage in pipeline])
        for turn, stage in pipeline:
            ranks = [self._renamed(chunks[rank][turn], before, self._path(rank)) for rank in stage]
            for held, rank in zip(ranks, stage, strict=True):
                if odd := sorted(held.keys() ^ ranks[0].keys()):
                    raise Refusal(self._path(rank), f"only one of it and {stage[0]} holds {some(odd)}", RESTORE)
            for name in filterfalse(skip, ranks[0]):
                if cuts.fused(name):
                    whole = self._in_parts(name, ranks, cuts, args)
                else:
                    whole = {name: self._whole(name, ranks, cuts)}
                for part, tensor in whole.items():
                    names.put(tensors, part, tensor, self.folder)
            for stack in ("decoder", "mtp"):
                before[stack] = names.layer_count(ranks[0], stack) or before[stack]
        return tensors

    def _renamed(self, chunk: dict[str, Lazy], before: Counter[str], path: Location) -> dict[str, Lazy]:
        """Each chunk numbers its layers from 0, and stages may be uneven, so count the layers before it."""

        def renamed() -> Iterator[tuple[str, Lazy]]:
            for name, tensor in chunk.items():
                if old := OLD_EXPERTS.fullmatch(name):
                    name = f"{old[1]}experts.linear_fc{old[2]}.weight"
                    tensor = self._old_experts(tensor, chunk.get(f"{old[1]}router.weight"), old[2] == "1", path)
                name = names.unwrapped(name)
                if layer := names.LAYER.fullmatch(name):
                    name = f"{layer[1]}.layers.{int(layer[2]) + before[layer[1]]}.{layer[3]}"
                yield name, tensor

        return names.canonical(renamed(), path)

    def _old_experts(self, tensor: Lazy, router: Lazy | None, first: bool, path: Location) -> Lazy:
        """`GroupedMLP` keeps a rank's experts in one matrix, whose bytes are each expert's transposed weights."""
        total, hidden = router.shape if router is not None and router.ndim == 2 else (0, 0)
        local = total // self.degrees.ep
        if not local * hidden or not tensor.nbytes or prod(tensor.shape) % (local * hidden):
            raise Refusal(path, f"its grouped experts, {tensor}, do not fit its router, {router}", RESTORE)
        inner = prod(tensor.shape) // (local * hidden)
        shape = (local, hidden, inner) if first else (local, inner, hidden)
        if not isinstance(tensor, Stored) or tensor.strides != row_strides(tensor.shape):
            raise Refusal(path, "its grouped experts are not in row order", "Save it as torch_dist.")
        return Stored(tensor.record, tensor.dtype, shape, offset=tensor.offset).permute(0, 2, 1)

    def _in_parts(
        self, name: str, ranks: Sequence[dict[str, Lazy]], cuts: Cuts, args: Mapping[str, Any]
    ) -> dict[str, Lazy]:
        """A rank holds its rows of each part end to end, as of z, x, B, C and dt in Mamba's `in_proj`."""
        tp, fused = self.degrees.tp, cuts.fused(name)
        assert fused is not None
        if not args:
            cause = f"it has no args, so nothing says where the parts of {name} begin"
            raise Refusal(self.folder, cause, "Convert it to Hugging Face with its origin, or save it as torch_dist.")
        sizes = cuts.part_sizes(name, args, str(self.folder))
        shards = names.alike([rank[name] for rank in ranks[:tp]], name, self.folder, axes=1)
        if shards[0].shape[0] * tp != sum(sizes) or any(size % tp for size in sizes):
            cause = f"{name} is {shards[0]} on each of {tp} ranks, but its parts should have {some(sizes, 6)} rows"
            raise Refusal(self.folder, cause, "Use the config of the model that was trained.")
        whole = self._joined(name, ranks[:tp], Cut(0, tuple(sizes)))
        return dict(zip(fused[1], whole.split(sizes), strict=True))

    def _whole(self, name: str, ranks: Sequence[dict[str, Lazy]], cuts: Cuts) -> Lazy:
        cut = cuts.of(name, ranks[0], transformer_engine=self._holds_whole_latent(name, ranks[0]))
        names.alike([rank[name] for rank in ranks], name, self.folder, axes=row_axis(name))
        if not names.is_routed(name):
            return self._joined(name, ranks[: self.degrees.tp], cut)
        etp = self.degrees.etp
        return join([self._joined(name, ranks[ep * etp : (ep + 1) * etp], cut) for ep in range(self.degrees.ep)])

    def _holds_whole_latent(self, name: str, rank: dict[str, Lazy]) -> bool:
        """The up projection's columns, which are never cut, say how many rows the whole down projection has."""
        latent = _LATENT_DOWN.fullmatch(name)
        up = rank.get(name.replace("_down_", "_up_"))
        if not latent or up is None or not up.ndim or not rank[name].ndim:
            return True
        has_rotary_rows = latent[1] == "kv" and self.args.get("qk_pos_emb_head_dim")
        rotary = count_in(self.args, "qk_pos_emb_head_dim", self.folder) if has_rotary_rows else 0
        return rank[name].shape[0] >= up.shape[-1] + (rotary or 0)

    def _joined(self, name: str, ranks: Sequence[dict[str, Lazy]], cut: Cut | None) -> Lazy:
        """A tensor whose cut we do not know passes if all ranks have the same."""
        state = tensor_parallel.joined(ranks, {name: cut or WHOLE}, self.folder)
        if all(overlapped(lambda copy: same_bits(copy.used, copy.other, trust_crcs=True), state.replicas)):
            self.replicas |= {copy.other: copy for copy in state.replicas}
            return state.weights[name]
        if cut is None:
            cause = f"{name} differs between TP ranks, and we do not know how it is cut"
            raise Refusal(self.folder, cause, f"Save it as torch_dist, or leave it out with --drop '{name}'.")
        raise Corrupt(self.folder, f"{name} must be the same on every TP rank, but it differs", RESTORE)
