"""SwissArmyTransformer folders: `latest`, `model_config.json`, and a file for each tensor-parallel rank."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine.plan import File, json_file
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats import torch_file
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import RESTORE, read_json
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import brief, iteration_in, require_agreement, require_own_names
from ckptjobs.trainers.save import LATEST, Save

CONFIG = "model_config.json"
RANK_FILE = re.compile(r"mp_rank_(0[0-9]|[1-9][0-9]{1,9})_model_states\.pt")
FILES = (LATEST, re.escape(CONFIG), rf"(?P<iteration>[0-9]+|release)/(?P<weights>{RANK_FILE.pattern})")
"""`Plan.replaces` for such an output."""

_DEGREE = "model_parallel_size"
_KEPT = ("module", "iteration")
_IN_EVERY_MODEL = "transformer.layers.0.attention.dense.weight"


def rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02}_model_states.pt"


@dataclass(frozen=True)
class RankFiles:
    folder: Location
    iteration: Iteration
    trees: Sequence[Mapping[Any, Any]]
    """Each rank's whole file. All have the same tensor names, dtypes and shapes in `module`."""
    config: dict[str, Any] | None

    @property
    def ranks(self) -> list[dict[str, Lazy]]:
        return [tree["module"] for tree in self.trees]

    @property
    def training_keys(self) -> list[str]:
        """The keys beside the model, which hold for one degree only."""
        return list(dict.fromkeys(brief(key) for tree in self.trees for key in tree if key not in _KEPT))

    def rank_files(self, ranks: Sequence[Mapping[str, Lazy]]) -> list[File]:
        """The files of this iteration with other ranks."""
        kept = {key: self.trees[0][key] for key in _KEPT if key in self.trees[0]}
        return [
            torch_file.file(f"{self.iteration}/{rank_file(rank)}", kept | {"module": dict(module)})
            for rank, module in enumerate(ranks)
        ]

    def side_files(self, tp: int) -> list[File]:
        config = [] if self.config is None else [json_file(CONFIG, self.config | {_DEGREE: tp})]
        return [File(LATEST, [str(self.iteration).encode()]), *config]


def has_sats_names(tree: Mapping[Any, Any]) -> bool:
    return isinstance(tree["module"], dict) and _IN_EVERY_MODEL in tree["module"]


def is_trained_by_sat(tree: Mapping[Any, Any]) -> bool:
    """Of a file that DeepSpeed saved. ChatGLM's own transformers code has SAT's names, but neither of the others."""
    return has_sats_names(tree) and ("iteration" in tree or tree.get("mp_world_size") != 1)


def _tree(path: Location) -> dict[Any, Any]:
    opened = torch_file.read(path)
    require_own_names({path: opened.saved_as})
    tree = opened.tree
    fix = "Name a checkpoint that SwissArmyTransformer saved."
    if not isinstance(tree, dict) or not isinstance(module := tree.get("module"), dict) or not module:
        raise Refusal(path, "it has no tensors under the key `module`", fix)
    if odd := [brief(name) for name, value in module.items() if type(name) is not str or not isinstance(value, Lazy)]:
        raise Refusal(path, f"these entries of `module` are not plain tensors: {some(odd)}", fix)
    return tree


def read(save: Save) -> RankFiles:
    """Headers alone. Whether the last ranks are there shows only in the shapes, which are the layout's business."""
    folder = save.folder
    found = {int(match[1]) for match in map(RANK_FILE.fullmatch, save.names) if match}
    if not found:
        fix = f"Name the folder that holds `{LATEST}`, or choose another iteration."
        raise Refusal(folder, f"it has no rank files such as {rank_file(0)}", fix)
    if len(found) <= max(found):
        missing = some(rank_file(rank) for rank in range(min(max(found), limits.RANKS)) if rank not in found)
        raise Refusal(folder, f"it has rank {max(found)}, but these files are missing: {missing}", RESTORE)
    names = list(map(rank_file, range(len(found))))
    trees = dict(zip(names, overlapped(_tree, [folder / name for name in names]), strict=True))
    facts = {"iteration": {file: brief(tree.get("iteration", "none")) for file, tree in trees.items()}}
    for name in dict.fromkeys(name for tree in trees.values() for name in tree["module"]):
        facts[name] = {file: str(tree["module"].get(name, "absent")) for file, tree in trees.items()}
    require_agreement(folder, facts)

    first = trees[rank_file(0)]
    config = (save.root or folder) / CONFIG
    return RankFiles(
        folder,
        iteration_in(first.get("iteration")) if save.iteration is None else save.iteration,
        list(trees.values()),
        read_json(config) if storage.exists(config) else None,
    )
