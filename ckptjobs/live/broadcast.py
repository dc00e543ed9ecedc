"""Load a checkpoint on rank 0, and hand each rank the part that it holds."""

from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint.storage import StorageReader
from xxhash import xxh3_128_digest

from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.live.ranks import Ranks
from ckptjobs.live.shard_requests import Answer, Loaded, ShardRequests, answer
from ckptjobs.live.state import State
from ckptjobs.live.storage import Storage, open_storage
from ckptjobs.live.transfer import transfer
from ckptjobs.tensors.lazy import Lazy


def _distinct(team: Ranks, wishes: ShardRequests) -> dict[ShardRequests, list[int]]:
    """On rank 0, the ranks that have each list of wishes. A thousand equal lists travel as one."""
    digests = team.gather(xxh3_128_digest(repr(wishes).encode()))
    alike: dict[bytes, list[int]] = defaultdict(list)
    for rank, digest in enumerate(digests):
        alike[digest].append(rank)
    speakers = team.lead(lambda: {ranks[0] for ranks in alike.values()})
    spoken = team.gather(wishes if team.rank in speakers else None)
    return {own: alike[digests[rank]] for rank, own in enumerate(spoken) if own}


def _report_missing(names: list[str], where: str, strict: bool) -> None:
    cause = f"it holds nothing for {some(names, 100)}"
    if strict:
        fix = "Use the checkpoint of this model, and give values to buffers on the meta device before loading."
        raise Refusal(where, cause, fix)
    log.warning("%s: %s. These keep their values, or stay on the meta device.", where, cause)


def rank0_load_and_broadcast_weights(
    load_state: MutableMapping[str, Any], storage_reader: StorageReader, *, strict: bool = False
) -> Loaded:
    """Do what `torch.distributed.checkpoint.load` does, with rank 0 alone touching storage. Call it on every rank.

    `load_state` holds Stateful objects, under `"model"` and optionally `"optimizer"`. Each rank receives only what it
    holds of each tensor. A key that the checkpoint lacks is named in a warning, as is a buffer of `.model` that would
    stay on the meta device; with `strict`, either raises `Refusal` before any value changes. An error on any rank
    raises on all. The result lists the keys that were `loaded`, `missing` and `unused`.
    """
    team = Ranks()
    storage: Storage | None = None
    tensors: dict[str, Lazy] = {}

    def decide() -> Answer:
        nonlocal storage, tensors
        storage = open_storage(storage_reader)
        decided, tensors = answer(teams, all_holdings, storage)
        if decided.result.missing:
            _report_missing(decided.result.missing, storage.where, strict)
        return decided

    state = team.each(lambda: State(load_state))
    with torch.no_grad():
        wishes, holdings = team.each(state.wishes)
        teams, all_holdings = _distinct(team, wishes), team.gather(holdings)
        decided = team.lead(decide)
        parts = team.each(lambda: state.prepare(decided, team.device))
        transfer(team, decided.schedule, parts, tensors, storage.threads if storage else 0)
        team.each(lambda: storage and storage.finish())
        team.each(state.commit)
    team.each(state.hand_back)
    return decided.result
