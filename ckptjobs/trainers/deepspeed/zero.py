"""ZeRO's optimizer files, one for each rank."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import torch_file
from ckptjobs.models.training import adam
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import brief, require_own_names, require_same_facts, section
from ckptjobs.trainers.deepspeed.model_file import ModelFile, parallelism, unsupported
from ckptjobs.trainers.deepspeed.partitions import STALE, EndToEnd, PieceByPiece, Run
from ckptjobs.trainers.deepspeed.source import MASTER, OptimizerSource, is_master_of
from ckptjobs.trainers.deepspeed.tags import Tag


class _Rank:
    def __init__(self, path: Location, is_stage_3: bool) -> None:
        self.file = SourceFile(path)
        opened = torch_file.read(path)
        self.saved, self.saved_as = section(opened.tree, "optimizer_state_dict"), opened.saved_as
        masters = self.saved.get("fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups")
        if not isinstance(masters, list):
            stage = "stage 3" if is_stage_3 else "stage 1 or 2"
            raise Refusal(path, f"it has no masters of ZeRO {stage}, which the model file is from", STALE)
        self.masters = masters
        inner = self.saved.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state")
        if isinstance(inner, list):  # `elastic_checkpoint` saves each group's state, and no hyperparameters
            inner = {"state": dict(enumerate(inner))}
        self.torch_state_dict = section(inner)

    def run(self, slot: str, group: int) -> Run:
        state = section(section(self.torch_state_dict, "state").get(group))
        values = self.masters[group] if slot == MASTER else state.get(slot)
        if not isinstance(values, Lazy):
            cause = f"it has no {slot} for flat buffer {group}"
            raise self.file.damaged(cause) if slot == MASTER else Refusal(self.file.path, cause, adam.WEIGHTS_ALONE)
        return Run(self.file.path, values)

    def partition_counts(self) -> list[str]:
        counts = self.saved.get("partition_count")
        return list(dict.fromkeys(map(brief, counts if isinstance(counts, list) else [counts])))

    def facts(self) -> dict[str, str]:
        """What all ranks of one save have alike. No checksum ties their files together."""
        path, groups = self.file.path, self.torch_state_dict.get("param_groups")
        rate = section(groups[0]).get("lr") if isinstance(groups, list) and groups else None
        steps = steps_in(self.torch_state_dict)
        return {
            "the number of ranks": ", ".join(self.partition_counts()),
            "the number of flat buffers": str(len(self.masters)),
            "the optimizer's step": brief(int(adam.number(steps[0], "step", path))) if steps else "none",
            "the learning rate": brief(rate),
        }


def steps_in(state_dict: Mapping[Any, Any]) -> list[object]:
    """Each parameter's state has its step, or else each group has, as with apex's optimizers."""
    groups = state_dict.get("param_groups")
    for holders in (section(state_dict, "state").values(), groups if isinstance(groups, list) else ()):
        if steps := [holder["step"] for holder in map(section, holders) if "step" in holder]:
            return steps
    return []


class ZeroFiles(OptimizerSource):
    def __init__(self, tag: Tag, model: ModelFile) -> None:
        if "offloaded_tensors" in tag.names:
            raise unsupported(tag.folder, "the optimizer offloaded to NVMe", "it has offloaded_tensors")
        paths = tag.require_exactly(tag.optimizer_files_of(model.ranks), tag.optimizer_files, model.ranks)
        self._ranks = overlapped(lambda path: _Rank(path, tag.is_stage_3), paths)
        require_own_names({rank.file.path: rank.saved_as for rank in self._ranks})
        facts = overlapped(_Rank.facts, self._ranks)
        first, groups = self._ranks[0], model.groups()
        if len(first.partition_counts()) > 1 or first.saved.get("ds_zero_partition_groups"):
            raise parallelism(paths[0], "expert", "its groups are cut over different numbers of ranks")
        require_same_facts(tag.folder, {path.name: its for path, its in zip(paths, facts, strict=True)})
        if first.partition_counts() != [str(model.ranks)] or len(first.masters) != len(groups):
            cause = f"it has other numbers of ranks or of parameter groups than {model.path.name}"
            raise Refusal(paths[0], cause, "They come from different saves. Choose another iteration.")
        self._layouts: Sequence[EndToEnd | PieceByPiece]
        if tag.is_stage_3:
            self._layouts = [PieceByPiece(shapes) for shapes in groups]
        else:
            layouts = [EndToEnd(shapes, self._gaps(index, len(shapes))) for index, shapes in enumerate(groups)]
            self._layouts = layouts
            self._require_own_masters(layouts, model)

    def _gaps(self, group: int, parameters: int) -> list[int]:
        first = self._ranks[0]
        saved = first.saved.get("param_alignment_paddings")
        if saved is None:
            return [0] * parameters
        gaps = saved[group] if isinstance(saved, list) and group < len(saved) else None
        if not isinstance(gaps, list) or len(gaps) != parameters or not all(type(n) is int and n >= 0 for n in gaps):
            raise Refusal(first.file.path, "its param_alignment_paddings do not fit the model's parameters", STALE)
        return gaps

    def _require_own_masters(self, layouts: Sequence[EndToEnd], model: ModelFile) -> None:
        """The model file has the whole weights, so a few values show a file of another run or another rank."""
        masters, weights = self.tensors(MASTER), model.module()
        foreign = {
            rank
            for layout in layouts
            for rank, (name, part) in layout.largest_parts(len(self._ranks)).items()
            if name in weights and not is_master_of(masters[name], weights[name], part)
        }
        if foreign:
            files = some(self._ranks[rank].file.path.name for rank in sorted(foreign))
            cause = f"the masters in {files} do not match the weights in {model.path.name}"
            fix = (
                "They come from different saves, or the run swapped its weights before it saved, as for an EMA. "
                "Choose another iteration, or name the model file as the input to take its weights."
            )
            raise Refusal(model.path.parent, cause, fix)

    def tensors(self, slot: str) -> dict[str, Lazy]:
        found: dict[str, Lazy] = {}
        for group, layout in enumerate(self._layouts):
            found |= layout.tensors([rank.run(slot, group) for rank in self._ranks])
        return found

    def torch_state_dict(self) -> Mapping[Any, Any]:
        return self._ranks[0].torch_state_dict

    def steps(self) -> list[object]:
        return steps_in(self.torch_state_dict())

    def size(self) -> int:
        return sum(rank.file.size for rank in self._ranks)
