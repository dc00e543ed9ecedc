"""A Megatron-LLM checkpoint with its query and key rows in the other rotary order."""

import re
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.engine import receipt
from ckptjobs.engine.plan import File, Plan, alone
from ckptjobs.engine.receipt import Receipt
from ckptjobs.formats import torch_file
from ckptjobs.formats.torch_file import Saved
from ckptjobs.models import rotary
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import dotted
from ckptjobs.trainers.megatron_llm import files
from ckptjobs.trainers.megatron_llm.files import Rank
from ckptjobs.trainers.megatron_llm.optimizer import Keys, owners_of
from ckptjobs.trainers.megatron_llm.trainer import MegatronLlmCheckpoint
from ckptjobs.trainers.save import TRACKER

_JOB = "permute-qkv"
_QKV = re.compile(
    r"language_model\.(encoder|transformer)\.layers\.[0-9]+\.(self_)?attention\.query_key_value\.(weight|bias)"
)
_ABSOLUTE_PATH = re.compile(r"(/[^/\0]{0,255}){1,15}")
_OPTIMIZER_KEYS = ("optimizer", "opt_param_scheduler")
_AS_SAVED = "Use a checkpoint as Megatron-LLM or its importer saves it."


class _Heads(NamedTuple):
    """A rank's QKV matrix."""

    groups: int
    queries: int
    size: int
    hidden: int

    @property
    def rows(self) -> int:
        return self.groups * (self.queries + 2) * self.size


def _heads(rank: Rank, tp: int) -> _Heads:
    rank.require_grouped_rows()
    hidden, heads = rank.count("hidden_size"), rank.count("num_attention_heads")
    groups, size = rank.count("num_attention_heads_kv", heads), rank.count("kv_channels", hidden // heads)
    if size % 2:
        cause = f"a query_key_value head has {size} rows, an odd size, and rotary embeddings turn rows in pairs"
    elif heads % groups:
        cause = f"its args give query_key_value {heads} heads, which do not make {groups} equal groups"
    elif groups % tp:
        cause = (
            f"its {groups} key-value heads do not divide over TP {tp}, so a query_key_value group is cut across ranks"
        )
    else:
        return _Heads(groups // tp, heads // groups, size, hidden)
    raise Refusal(rank.path, cause, _AS_SAVED)


def _qkv_places(rank: Rank, heads: _Heads) -> list[tuple[Any, Keys]]:
    """Each tensor whose rows move, as a tree and the keys that lead to it there."""
    places, unknown, misfits = [], [], []
    for model in rank.models:
        for keys, value in torch_file.leaves(model, rank.path):
            name = dotted(keys)
            if "query_key_value" not in name:
                continue
            wanted = (heads.rows, heads.hidden) if name.endswith("weight") else (heads.rows,)
            if not _QKV.fullmatch(name) or not isinstance(value, Lazy):
                unknown.append(name)
            elif value.shape != wanted:
                misfits.append(f"{name} is {list(value.shape)}, not {list(wanted)}")
            places.append((model, keys))
    if unknown:
        raise Refusal(rank.path, f"no rule says how the rows of these are ordered: {some(unknown)}", _AS_SAVED)
    if misfits:
        layout = f"{heads.groups} groups of {heads.queries} + 2 heads of {heads.size} rows"
        raise Refusal(rank.path, f"its args give each rank {layout}, but {some(misfits, 3)}", _AS_SAVED)
    optimizer = rank.tree.get("optimizer")
    if places and optimizer is not None:
        stages = [rank.tensors(model) for model in rank.models]
        owners = owners_of(optimizer, rank.tensors(optimizer), stages, rank.path)
        places += [(optimizer, keys) for keys, owner in owners.items() if _QKV.fullmatch(owner.name)]
    return places


def _twin(tensor: Saved) -> Saved:
    """The same tensor as another object. An entry that is tied to it keeps its order."""
    twin = Saved(tensor.record, tensor.dtype, tensor.shape, tensor.strides, tensor.offset)
    twin.parameter, twin.requires_grad = tensor.parameter, tensor.requires_grad
    return twin


def _permuted(rank: Rank, name: str, places: list[tuple[Any, Keys]], heads: _Heads, revert: bool) -> File:
    data: dict[Lazy, Lazy] = {}
    if places:
        order = rotary.grouped_qkv_order(heads.groups, heads.queries, heads.size, to_pairs=not revert)
    for tree, keys in places:
        holder = reduce(getitem, keys[:-1], tree)
        if isinstance(holder, tuple):
            raise Refusal(rank.path, f"{dotted(keys)} is in a tuple, where the trainer has a dict", _AS_SAVED)
        holder[keys[-1]] = own = _twin(holder[keys[-1]])
        data[own] = own.take(order)
    return torch_file.file(name, rank.tree, protocol=rank.protocol, data=data)


def _receipt_of_start(rank: Rank) -> tuple[Location, Receipt] | None:
    """That of the folder which the run's `--load` named, if this machine shows it to us."""
    load = rank.args.get("load")
    if type(load) is not str or not _ABSOLUTE_PATH.fullmatch(load):
        return None
    try:
        made = receipt.read(Path(load))
    except PermissionError:
        return None
    return (Path(load), made) if made else None


def _earlier_pass(run: Location, saved: files.RankFiles, revert: bool) -> Location | None:
    """The output of a pass in this direction that the save was probably trained from. That output itself is refused."""
    own = receipt.read(run)
    found = (run, own) if own else _receipt_of_start(saved.ranks[0])
    if found is None or found[1].job != _JOB or found[1].options.get("revert") != revert:
        return None
    if own and saved.name_of(saved.ranks[0]) in own.files:
        done = f"{_JOB} --revert" if revert else _JOB
        cause = f"its receipt shows that it was already permuted by {done}, and a second pass would ruin the model"
        raise Refusal(run, cause, f"Use it as it is. To undo that pass, {'leave out' if revert else 'pass'} --revert.")
    return found[0]


def plan(
    checkpoint: MegatronLlmCheckpoint, named: Location, *, revert: bool, drop_optimizer: bool, allow_second: bool
) -> Plan:
    """`named` is the input as the user named it."""
    save, saved = checkpoint.save, checkpoint.files
    details: dict[str, object] = {"rotary_rows": "halves" if revert else "pairs"}
    earlier = _earlier_pass(save.root or save.folder, saved, revert)
    if earlier and not allow_second:
        cause = f"its run began from {earlier}, which is already permuted, and a second pass would ruin the model"
        fix = "Use it as it is. If this iteration does not descend from that output, pass --allow-second-permutation."
        raise Refusal(save.folder, cause, fix)
    if earlier:
        details["earlier_permutation"] = str(earlier)
    if saved.optimizer_shards and not drop_optimizer:
        shards = some(f"{path.parent.name}/{path.name}" for path in saved.optimizer_shards)
        cause = f"the distributed optimizer cuts its state with no regard to rows, so it cannot be permuted: {shards}"
        raise Refusal(save.folder, cause, "Pass --drop-optimizer to convert the weights alone.")
    if drop_optimizer:
        for rank in saved.ranks:
            for key in _OPTIMIZER_KEYS:
                rank.tree.pop(key, None)

    heads = _heads(saved.ranks[0], len(saved.stages[0]))
    places = [_qkv_places(rank, heads) for rank in saved.ranks]
    if not any(places):
        raise Refusal(save.folder, "it has no query_key_value tensor, so there is nothing to permute", _AS_SAVED)
    ranks = [
        _permuted(rank, saved.name_of(rank), own, heads, revert) for rank, own in zip(saved.ranks, places, strict=True)
    ]
    is_run = save.root is not None and (save.root == named or storage.exists(save.root / TRACKER))
    beside, left = files.side_files(save.root if is_run else None, saved.iteration)
    if left:
        log.info("%s: left behind: %s", save.root, some(left, 30))
        details["left_behind"] = left
    return Plan(
        save.source,
        alone([*ranks, *beside]),
        replaces=files.FILES,
        details=details,
        advice="Train on from it with --no_load_optim or --finetune." if drop_optimizer else "",
    )
