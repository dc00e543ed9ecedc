"""epfLLM Megatron-LLM folders: a `torch.save` file for each tensor-parallel rank of each pipeline stage."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine import receipt
from ckptjobs.engine.plan import File
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats import pickles, torch_file
from ckptjobs.storage.location import Location, is_within
from ckptjobs.storage.sources import RESTORE
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.stored import whole_file
from ckptjobs.trainers import rank_folders
from ckptjobs.trainers.agreement import brief, iteration_in, require_agreement
from ckptjobs.trainers.save import TRACKER, Save, megatron_folder

FILES = (
    re.escape(TRACKER),
    r"tokenizer\.model",
    r"(?P<iteration>iter_[0-9]+|release)/mp_rank_[0-9_]+/(?P<weights>model_optim_rng|model_rng|optim)\.pt",
)
"""`Plan.replaces` for such an output."""

_RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,5})(?:_([0-9]{3,5}))?(?:_[0-9]{3,6})?")
_MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt")
_TOKENIZER_FILE = re.compile(
    r"tokenizer\.(model|json)|(tokenizer_config|special_tokens_map|added_tokens)\.json|(.*-)?(vocab\.json|merges\.txt)"
)
_OPTIMIZER_SHARD = "optim.pt"
_TP, _PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
_SHARED_ARGS = (_TP, _PP, "num_layers", "hidden_size", "num_attention_heads", "num_attention_heads_kv", "kv_channels")
_OWN_ARGS = {"num_attention_heads_kv", "parallel_attn", "glu_activation", "tie_embed_logits"}
_FOREIGN = "Name a checkpoint of epfLLM's Megatron-LLM."


@dataclass(frozen=True)
class Rank:
    path: Location
    tree: dict[Any, Any]
    protocol: int

    @property
    def args(self) -> dict[str, Any]:
        return pickles.attributes(self.tree.get("args"))

    def count(self, name: str, default: int | None = None) -> int:
        """One of `args`."""
        value = default if self.args.get(name) is None else self.args[name]
        if type(value) is not int or not 0 < value < 1 << 31:
            raise Refusal(self.path, f"args.{name} must be a count, not {brief(value)}", _FOREIGN)
        return value

    def require_grouped_rows(self) -> None:
        version = self.tree.get("checkpoint_version", 0)
        if not isinstance(version, int | float) or not version >= 2:
            order = "below 2.0 the query_key_value rows have another order"
            fix = "Load it in the trainer and save it again."
            raise Refusal(self.path, f"its checkpoint_version is {brief(version)}, and {order}", fix)

    @property
    def models(self) -> list[dict[Any, Any]]:
        """The state of each virtual stage, in order."""
        keys = ["model", *(f"model{stage}" for stage in range(len(self.tree)))]
        models = [self.tree[key] for key in keys if key in self.tree]
        if not models or not all(isinstance(m, dict) and isinstance(m.get("language_model"), dict) for m in models):
            raise Refusal(self.path, "it has no `language_model` under `model`, so no query_key_value either", _FOREIGN)
        return models

    def tensors(self, tree: Any) -> dict[tuple[Any, ...], Lazy]:
        """The tensors in a part of this file, in the file's order, by the keys that lead to them."""
        return {path: leaf for path, leaf in torch_file.leaves(tree, self.path) if isinstance(leaf, Lazy)}


@dataclass(frozen=True)
class RankFiles:
    iteration: Iteration
    stages: Sequence[Sequence[Rank]]
    """The tensor-parallel ranks of each pipeline stage."""
    optimizer_shards: Sequence[Location]
    """The distributed optimizer's files."""

    @property
    def ranks(self) -> list[Rank]:
        return [rank for stage in self.stages for rank in stage]

    def name_of(self, rank: Rank) -> str:
        """The rank's file, as a path in a run's folder."""
        return f"{megatron_folder(self.iteration)}/{rank.path.parent.name}/{rank.path.name}"


def _holding(save: Save, files: Sequence[str]) -> list[Location]:
    paths = [save.folder / name / file for name in save.names if _RANK_FOLDER.fullmatch(name) for file in files]
    return list(compress(paths, overlapped(storage.exists, paths)))


def _rank(path: Location) -> Rank:
    file = torch_file.read(path)
    if not isinstance(file.tree, dict) or not pickles.attributes(file.tree.get("args")):
        raise Refusal(path, "it has no `args`, which give the model's sizes", _FOREIGN)
    return Rank(path, file.tree, file.protocol)


def rank_files(save: Save) -> list[str]:
    """The model's files in the ranks' folders. NVIDIA's Megatron has the same."""
    ranks = list(filter(_RANK_FOLDER.fullmatch, save.names))
    inside = dict(zip(ranks, overlapped(storage.names, [save.folder / rank for rank in ranks]), strict=True))
    return [f"{rank}/{name}" for rank, names in inside.items() for name in names if name.startswith("model_")]


def first_rank(save: Save) -> Rank | None:
    """None if there is none that can be read."""
    paths = (save.folder / name / file for name in save.names if _RANK_FOLDER.fullmatch(name) for file in _MODEL_FILES)
    try:
        return next(map(_rank, filter(storage.exists, paths)), None)
    except Refusal:
        return None


def signs(save: Save) -> tuple[bool, bool]:
    """Whether the first rank has args that only this fork has, and a `language_model`, as before Megatron Core."""
    rank = first_rank(save)
    if rank is None:
        return False, False
    model = rank.tree.get("model", rank.tree.get("model0"))
    return not _OWN_ARGS.isdisjoint(rank.args), isinstance(model, dict) and "language_model" in model


def _rank_folders(first: Rank, found: Sequence[str]) -> list[list[str]]:
    places = [match for match in map(_RANK_FOLDER.fullmatch, found) if match]
    tp = first.count(_TP, 1 + max(int(place[1]) for place in places))
    pp = first.count(_PP, 1 + max(int(place[2] or 0) for place in places))
    if tp * pp > limits.RANKS:
        raise Refusal(first.path, f"its args give {tp * pp} ranks, past the limit of {limits.RANKS}", _FOREIGN)
    suffixes = [f"_{stage:03}" for stage in range(pp)] if pp > 1 else [""]
    return [[f"mp_rank_{rank:02}{suffix}" for rank in range(tp)] for suffix in suffixes]


def read(save: Save) -> RankFiles:
    """Headers alone. Every rank that `args` speaks of must be there, and from the same save."""
    folder, paths = save.folder, _holding(save, _MODEL_FILES)
    if not paths:
        fix = f"Name the folder that holds {TRACKER}, or choose another iteration."
        raise Refusal(folder, f"it has no rank files such as mp_rank_00/{_MODEL_FILES[0]}", fix)
    found = {path.parent.name: path for path in paths}
    if twice := [path.parent.name for path in paths if found[path.parent.name] != path]:
        cause = f"these folders hold both {' and '.join(_MODEL_FILES)}: {some(twice)}"
        raise Refusal(folder, cause, "They come from different saves. Remove the stale files.")
    first = _rank(paths[0])
    stages = _rank_folders(first, list(found))
    wanted = [name for stage in stages for name in stage]
    degrees = f"TP {len(stages[0])} and PP {len(stages)}"
    if missing := [name for name in wanted if name not in found]:
        raise Refusal(folder, f"it was saved at {degrees}, but these ranks are missing: {some(missing)}", RESTORE)
    if spare := sorted(found.keys() - set(wanted)):
        cause = f"it was saved at {degrees}, but it also holds {some(spare)}"
        raise Refusal(folder, cause, "Two saves are mixed here. Move away the folders of the older one.")

    opened = overlapped(lambda name: first if found[name] == first.path else _rank(found[name]), wanted)
    ranks = dict(zip(wanted, opened, strict=True))
    facts = {f"args.{key}": {name: brief(rank.args.get(key)) for name, rank in ranks.items()} for key in _SHARED_ARGS}
    for key in ("iteration", "checkpoint_version"):
        facts[key] = {name: brief(rank.tree.get(key)) for name, rank in ranks.items()}
    facts["the number of virtual stages"] = {name: str(len(rank.models)) for name, rank in ranks.items()}
    require_agreement(folder, facts)
    args = {name: rank.args for name, rank in ranks.items()}
    rank_folders.require_one_run(folder, args)
    rank_folders.require_own_places(folder, stages, args, len(stages[0]))
    return RankFiles(
        iteration_in(first.tree.get("iteration")) if save.iteration is None else save.iteration,
        [[ranks[name] for name in stage] for stage in stages],
        _holding(save, [_OPTIMIZER_SHARD]),
    )


def side_files(run: Location | None, iteration: Iteration) -> tuple[list[File], list[str]]:
    """A new tracker and the tokenizer beside the old one. Then the names of the other files there, which stay."""
    copied, left = [File(TRACKER, [str(iteration).encode()])], []
    for path in (run / name for name in storage.names(run) if name not in (TRACKER, receipt.NAME)) if run else ():
        if not storage.is_file(path):
            continue
        if _TOKENIZER_FILE.fullmatch(path.name) and is_within(storage.real(path), storage.real(path.parent)):
            copied.append(File(path.name, [whole_file(path)]))
        else:
            left.append(path.name)
    return copied, left
