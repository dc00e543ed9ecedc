"""One DeepSpeed save, opened: the masters where there are any, and the model files' tensors for all else."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ckptjobs.core.errors import Refusal, log
from ckptjobs.formats import torch_file
from ckptjobs.hf import compare_configs
from ckptjobs.models.training import adam
from ckptjobs.models.training.adam import Group, Optimizer, Trained
from ckptjobs.models.training.state import State
from ckptjobs.storage import sources
from ckptjobs.storage.location import Location
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import brief, require_own_names, require_same_facts, section
from ckptjobs.trainers.deepspeed.model_file import ModelFile
from ckptjobs.trainers.deepspeed.partitions import PieceByPiece, Run
from ckptjobs.trainers.deepspeed.source import MASTER, OptimizerSource
from ckptjobs.trainers.deepspeed.tags import Tag
from ckptjobs.trainers.deepspeed.universal import Universal
from ckptjobs.trainers.deepspeed.zero import ZeroFiles
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Checkpoint, Description

_BY_NAMES = "the checkpoint names each parameter, and the ranks' steps and sizes agree"
_FRAGMENTS = "frozen_param_fragments"


class DeepSpeedCheckpoint(Checkpoint):
    def __init__(self, save: Save, tag: Tag) -> None:
        super().__init__(save, "deepspeed-universal" if tag.is_universal else "deepspeed")
        self.surroundings = list(dict.fromkeys([tag.folder, *save.surroundings, tag.root]))
        self._tag, self.model_file = tag, ModelFile.first_of(tag)
        ranks = self.model_file.ranks
        self._model_paths = tag.require_exactly(tag.model_files_of(ranks), tag.model_files, ranks)
        _require_one_save(self._model_paths)
        self._source = self._open_source()

    def _open_source(self) -> OptimizerSource | None:
        tag = self._tag
        if tag.is_universal:
            return Universal(tag, self.model_file)
        if tag.optimizer_files:
            return ZeroFiles(tag, self.model_file)
        if tag.is_stage_3:
            cause = "at ZeRO stage 3 only the optimizer files hold the weights, and it has no *_optim_states.pt"
            fix = "Restore them. If a model.safetensors is beside the tag, `ckptjobs fsdp-to-hf` reads that."
            raise Refusal(tag.folder, cause, fix)
        if self.model_file.has_masters:
            log.warning("%s has no *_optim_states.pt, so these are the training weights, not the masters", tag.folder)
        return None

    @cached_property
    def _masters(self) -> dict[str, Lazy]:
        return self._source.tensors(MASTER) if self._source else {}

    @cached_property
    def _module(self) -> dict[str, Lazy]:
        """The state dict in the training dtype, as far as the model files hold it."""
        module = self.model_file.module()
        if not self._tag.is_stage_3:  # a wrapper's state dict may lack the frozen parameters, which are whole here
            return module | {name: t for name, t in self.model_file.tensors(_FRAGMENTS).items() if name not in module}
        buffers = self.model_file.buffers()
        whole = {name: tensor for name, tensor in module.items() if tensor.nbytes or name in buffers}
        return whole | self._frozen_at_stage_3()

    def _frozen_at_stage_3(self) -> dict[str, Lazy]:
        shapes = self.model_file.frozen()
        if not shapes:
            return {}
        fragments = overlapped(lambda path: ModelFile(path).tensors(_FRAGMENTS), self._model_paths)
        frozen: dict[str, Lazy] = {}
        for name, shape in shapes.items():
            runs = []
            for path, held in zip(self._model_paths, fragments, strict=True):
                if name not in held:
                    raise Refusal(path, f"it lacks its piece of the frozen {name}", sources.RESTORE)
                runs.append(Run(path, held[name]))
            frozen |= PieceByPiece({name: shape}).tensors(runs)
        return frozen

    @cached_property
    def ties(self) -> dict[str, str]:
        held = self._module | self._masters
        return {
            name: kept for name, kept in self.model_file.ties().items() if kept in held and name not in self._masters
        }

    def _read_state(self) -> State:
        weights = self._module | self._masters
        return State(weights | {name: weights[kept] for name, kept in self.ties.items()})

    def describe(self) -> Description:
        return Description(
            self.format,
            {name: tensor for name, tensor in self.state.weights.items() if name not in self.ties},
            ranks=self.model_file.ranks,
            family=compare_configs.model_type(self.surroundings),
            optimizer_bytes=self._source.size() if self._source else 0,
        )

    def read_optimizer(self) -> Optimizer:
        source, where = self._source, self._tag.folder
        if source is None:
            if self.model_file.has_masters:
                raise Refusal(where, "it has no *_optim_states.pt, which hold the optimizer", adam.WEIGHTS_ALONE)
            raise Refusal(where, "without ZeRO, DeepSpeed saves its optimizer without names", adam.WEIGHTS_ALONE)
        groups, group_of = self._groups(source.torch_state_dict())
        moments = [source.tensors(slot) for slot in adam.MOMENTS]
        weights, trained = dict(self.state.weights), {}
        for name, master in self._masters.items():
            if not self._tag.is_stage_3 and name in self._module:
                weights[name] = self._module[name]  # the master is then compared with it
            trained[name] = Trained(master, moments[0][name], moments[1][name], group_of[name])
        for name, kept in self.ties.items():
            weights[name] = weights[kept]
            if kept in trained:
                trained[name] = trained[kept]
        made = Optimizer.of(weights, trained, groups, adam.one_step(source.steps(), where), where)
        has_second_copy = not self._tag.is_stage_3 and not self._module.keys().isdisjoint(self._masters)
        is_scaled = section(self.model_file.tree, "ds_config", "fp16").get("enabled") is True
        return replace(
            made,
            samples=self.model_file.count("global_samples"),
            left_behind=["the loss scale"] if is_scaled else [],
            proof=made.proof if has_second_copy else _BY_NAMES,
        )

    def _groups(self, state_dict: Mapping[str, object]) -> tuple[list[Group], dict[str, Group]]:
        """The optimizer's groups, and each parameter's. A group lists flat buffers, by their index."""
        where, saved_groups = self._tag.folder, state_dict.get("param_groups")
        if not isinstance(saved_groups, list):
            cause = "its optimizer has no hyperparameters, which `elastic_checkpoint` leaves out"
            raise Refusal(where, cause, adam.WEIGHTS_ALONE)
        for state in section(state_dict, "state").values():
            adam.require_adams_state(section(state).keys(), where)
        configured = section(self.model_file.tree, "ds_config", "optimizer")
        is_adamw = brief(configured.get("type")).lower() == "adamw"
        decoupled = is_adamw or section(configured, "params").get("adam_w_mode") is not False
        groups = [Group.of(section(saved), where, decoupled) for saved in saved_groups]
        listed = [saved.get("params") for saved in saved_groups]
        group_of: dict[str, Group] = {}
        for index, shapes in enumerate(self.model_file.groups()):
            owners = [
                group for group, ids in zip(groups, listed, strict=True) if isinstance(ids, list) and index in ids
            ]
            if len(owners) != 1:
                raise Refusal(
                    where, f"its optimizer does not say which group flat buffer {index} is in", sources.RESTORE
                )
            group_of |= dict.fromkeys(shapes, owners[0])
        return groups, group_of


def _require_one_save(paths: Sequence[Location]) -> None:
    """The model files of one save mostly have one pickle, so a thousand ranks' need not all be parsed."""
    if len(paths) == 1:
        return
    saved_as, digests = zip(*overlapped(torch_file.name_and_pickle_digest, paths), strict=True)
    require_own_names(dict(zip(paths, saved_as, strict=True)))
    examples = dict(zip(digests, paths, strict=True))
    facts = {digest: ModelFile(path).facts() for digest, path in examples.items()}
    by_file = {path.name: facts[digest] for path, digest in zip(paths, digests, strict=True)}
    require_same_facts(paths[0].parent, by_file)
