"""The forms in which each rank saved its own parameters' state, without their names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from math import prod
from typing import Any, Protocol

from ckptjobs import storage
from ckptjobs.core.errors import Refusal
from ckptjobs.formats import dcp, torch_file
from ckptjobs.models.training.adam import SLOTS
from ckptjobs.models.training.masters import mismatch
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.megatron.checkpoint import Degrees, count_in
from ckptjobs.trainers.megatron.legacy import OPTIMIZER_FILE, Legacy
from ckptjobs.trainers.megatron.names import EMBEDDING, EXPERTS, OUTPUT
from ckptjobs.trainers.megatron.optimizer import buffers
from ckptjobs.trainers.megatron.optimizer.groups import Link
from ckptjobs.trainers.megatron.optimizer.ranks import Holdings, Rank

SAVED_SLOTS = dict(zip(SLOTS, ("param", "exp_avg", "exp_avg_sq"), strict=True))
"""Our names -> the distributed optimizer's."""
RANK_KEY = re.compile(r"((?:chained_([0-9]{1,3})\.)?optimizer\.distributed\.dp_group_idx_([0-9]{1,6})\.)(.+)")
_BUCKET_KEY = re.compile(r"(gbuf_idx_([0-9]{1,6})\.dtype_.*\.bucket_idx_([0-9]{1,6})\.)param")
_DEFAULT_BUCKET = 40_000_000
_BUCKET_FOR_EACH_DP_RANK = 1_000_000


@dataclass(frozen=True)
class Owner:
    """One optimizer of the chain, on one rank."""

    link: int
    rank: Rank
    index: int
    """The rank's number in that optimizer's model-parallel group."""


@dataclass(frozen=True)
class Buffer:
    parameters: Tensors
    bucket_size: int | None
    shared: Sequence[str]
    """The embedding of which another stage has a copy."""


class Form(Protocol):
    def read(self, owner: Owner, expected: Sequence[Buffer]) -> Iterator[tuple[str, Tensors]]:
        """Each slot of each buffer."""


def _require_count(found: int, expected: Sequence[Buffer], where: Location) -> None:
    if found != len(expected):
        raise mismatch(where, f"a rank saved {found} buffers, and its args and the model call for {len(expected)}")


class Buckets:
    """`dp_reshardable`: a DCP tensor for each bucket."""

    def __init__(self, stored: dcp.Contents) -> None:
        self._stored = stored
        self._prefixes: dict[tuple[int, int], str] = {}
        self._buckets: dict[tuple[int, int], dict[int, dict[int, str]]] = {}
        for key in filter(None, map(RANK_KEY.fullmatch, stored)):
            if bucket := _BUCKET_KEY.fullmatch(key[4]):
                owner = int(key[2] or 0), int(key[3])
                self._prefixes[owner] = key[1]
                self._buckets.setdefault(owner, {}).setdefault(int(bucket[2]), {})[int(bucket[3])] = key[1] + bucket[1]

    def read(self, owner: Owner, expected: Sequence[Buffer]) -> Iterator[tuple[str, Tensors]]:
        saved, where = self._buckets.get((owner.link, owner.index), {}), self._stored.folder
        _require_count(len(saved), expected, where)
        padded = self._padded_sizes(owner) if saved else {}
        for number, buffer in zip(sorted(saved), expected, strict=True):
            for slot, kind in SAVED_SLOTS.items():
                keys = sorted(saved[number].items())
                buckets = [self._bucket(key + kind, padded.get((number, place), 0)) for place, key in keys]
                yield slot, buffers.in_buckets(buffer.parameters, buckets, where)

    def _padded_sizes(self, owner: Owner) -> dict[tuple[int, int], int]:
        """By buffer and bucket. They are saved as `[[{dtypes: [size of each bucket]} for each buffer]]`."""
        key = f"{self._prefixes[owner.link, owner.index]}per_bucket_numel/shard_0_1"
        leaves = torch_file.leaves(self._stored.load(key), self._stored.folder) if key in self._stored.objects else ()
        return {(path[1], path[3]): size for path, size in leaves if len(path) == 4 and type(size) is int}

    def _bucket(self, key: str, padded_size: int) -> buffers.Bucket:
        stored = self._stored
        chunks = stored.chunks(key) if key in stored else []
        if not chunks or {len(stored.header(key).shape), *(len(at) * chunk.ndim for at, chunk in chunks)} != {1}:
            raise Refusal(stored.folder, f"{key} is missing, or is not flat", RESTORE)
        return buffers.Bucket(stored.header(key).shape[0], padded_size, chunks)


class Gathered:
    """`dp_zero_gather_scatter`: one pickled item has all of a rank's buffers."""

    def __init__(self, stored: dcp.Contents) -> None:
        self._stored = stored
        keys = filter(None, map(RANK_KEY.fullmatch, stored.objects))
        self._keys = {(int(key[2] or 0), int(key[3])): key[0] for key in keys if key[4].startswith("param_state/")}

    def read(self, owner: Owner, expected: Sequence[Buffer]) -> Iterator[tuple[str, Tensors]]:
        key = self._keys.get((owner.link, owner.index))
        return _end_to_end(item(self._stored, key) if key else {}, expected, self._stored.folder)


class RankFiles:
    """The legacy format's `distrib_optim.pt`, which holds the same."""

    def __init__(self, files: Legacy) -> None:
        self._files = files

    def read(self, owner: Owner, expected: Sequence[Buffer]) -> Iterator[tuple[str, Tensors]]:
        stage, rank = owner.rank
        path = self._files.folder / self._files.stages[stage][rank] / OPTIMIZER_FILE
        if not storage.exists(path):
            raise Refusal(path, "this file is missing, and it holds the rank's masters and moments", RESTORE)
        tree = torch_file.read(path).tree
        chain = tree if isinstance(tree, list) else [tree]
        return _end_to_end(chain[owner.link] if owner.link < len(chain) else {}, expected, path)


def item(stored: dcp.Contents, key: str) -> Any:
    """Megatron saves each object in a list of its own."""
    listed = stored.load(key)
    return listed[0] if isinstance(listed, list) and listed else listed


def _end_to_end(state: object, expected: Sequence[Buffer], where: Location) -> Iterator[tuple[str, Tensors]]:
    by_number = state if isinstance(state, dict) else {}
    saved = [by_number[number] for number in takewhile(by_number.__contains__, count())]
    if saved and not by_number.get("buckets_coalesced"):
        fix = "Load it in a newer Megatron with --ckpt-convert-update-legacy-dist-opt-format, and save it again."
        raise Refusal(where, "its optimizer is in the layout of megatron-core before 0.6", fix)
    _require_count(len(saved), expected, where)
    for by_dtypes, buffer in zip(saved, expected, strict=True):
        tensors = {path[-1]: tensor for path, tensor in torch_file.leaves(by_dtypes, where) if path}
        for slot, kind in SAVED_SLOTS.items():
            flat = tensors.get(kind)
            if not isinstance(flat, Lazy) or flat.ndim != 1:
                raise Refusal(where, f"a buffer of its optimizer has no flat `{kind}`", RESTORE)
            parameters = buffer.parameters
            starts = buffers.starts_end_to_end(parameters, flat.shape[0], buffer.bucket_size, buffer.shared, where)
            runs = {name: flat.narrow(0, starts[name], prod(tensor.shape)) for name, tensor in parameters.items()}
            yield slot, {name: run.reshape(*parameters[name].shape) for name, run in runs.items()}


@dataclass(frozen=True)
class Run:
    """What decides a run's buffers."""

    weights: Tensors
    holdings: Holdings
    chain: Sequence[Link]
    degrees: Degrees
    args: Mapping[str, Any]
    where: Location

    def read(self, form: Form) -> dict[str, dict[Rank, dict[str, Lazy]]]:
        """Each slot, as each rank saved it."""
        found: dict[str, dict[Rank, dict[str, Lazy]]] = {slot: {} for slot in SLOTS}
        for link, optimizer in enumerate(self.chain):
            size = self.degrees.ep * self.degrees.etp if optimizer.for_experts else self.degrees.tp
            for stage, rank in self.holdings:
                expected = list(self._buffers(link, (stage, rank))) if rank < size else []
                if not expected:
                    continue
                for slot, tensors in form.read(Owner(link, (stage, rank), stage * size + rank), expected):
                    found[slot].setdefault((stage, rank), {}).update(tensors)
        return found

    def _buffers(self, link: int, rank: Rank) -> Iterator[Buffer]:
        experts_apart = any(optimizer.for_experts for optimizer in self.chain)
        for_experts = self.chain[link].for_experts
        for turn in self._turns(link, len(self.holdings[rank])):
            held = self.holdings[rank][turn]
            mine = {name: t for name, t in held.items() if not experts_apart or (EXPERTS in name) == for_experts}
            for parameters in buffers.by_dtype(mine):
                yield Buffer(parameters, self._bucket_size(rank, turn), self._shared(held))

    def _turns(self, link: int, turns: int) -> range:
        """With --overlap-param-gather-with-optimizer-step, the first turn has an optimizer to itself."""
        dense = [optimizer for optimizer in self.chain if not optimizer.for_experts]
        if self.chain[link].for_experts or len(dense) == 1:
            return range(turns)
        return range(1) if link == 0 else range(1, turns)

    @cached_property
    def _has_mtp(self) -> bool:
        return any(name.startswith("mtp.") for name in self.weights)

    def _shared(self, held: Tensors) -> list[str]:
        """An embedding is shared if the last stage has it as its output layer, or has a copy for MTP layers."""
        tied = OUTPUT not in self.weights
        if self.degrees.pp == 1 or not (tied or self._has_mtp):
            return []
        if EMBEDDING in held:
            return [EMBEDDING]
        return [OUTPUT] if tied else []

    def _bucket_size(self, rank: Rank, turn: int) -> int | None:
        """Only the model's first part is cut into buckets, as the others' gradients are not waited for."""
        args, is_first = self.args, rank[0] == 0 and turn == 0
        if not is_first or not args.get("overlap_grad_reduce") or args.get("overlap_param_gather_with_optimizer_step"):
            return None
        if buckets := count_in(args, "ddp_num_buckets", self.where):
            return sum(prod(tensor.shape) for chunk in self.holdings[rank] for tensor in chunk.values()) // buckets
        if type(args.get("ddp_bucket_size")) is int:
            return int(args["ddp_bucket_size"])
        dp = count_in(args, "data_parallel_size", self.where) or 1
        return max(_DEFAULT_BUCKET, _BUCKET_FOR_EACH_DP_RANK * dp)
