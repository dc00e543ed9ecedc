"""Megatron-LLM's entry in the registry."""

from ckptjobs import storage
from ckptjobs.models.training.state import State
from ckptjobs.trainers.megatron_llm import files, model
from ckptjobs.trainers.save import TRACKER, Save
from ckptjobs.trainers.trainer import Description, OwnNamesOnly, Trainer


class MegatronLlmCheckpoint(OwnNamesOnly):
    def __init__(self, save: Save) -> None:
        super().__init__(save, "megatron-llm")
        self.files = files.read(save)

    def _read_state(self) -> State:
        return model.state(self.files, self.save.folder)

    def describe(self) -> Description:
        saved = self.files
        inside = sum(t.nbytes for rank in saved.ranks for t in rank.tensors(rank.tree.get("optimizer")).values())
        family = saved.ranks[0].args.get("model_name")
        return Description(
            self.format,
            self.state.weights,
            tp=len(saved.stages[0]),
            pp=len(saved.stages),
            family=family if isinstance(family, str) else None,
            optimizer_bytes=inside + sum(map(storage.size_under, saved.optimizer_shards)),
        )


class MegatronLlm(Trainer):
    name = "Megatron-LLM"
    job = "permute-qkv"
    trackers = (TRACKER,)
    needs_tracker = True

    def weight_files(self, save: Save) -> list[str]:
        return files.rank_files(save)

    def recognises(self, save: Save) -> bool:
        return any(files.signs(save))

    def read(self, save: Save) -> MegatronLlmCheckpoint:
        return MegatronLlmCheckpoint(save)


MEGATRON_LLM = MegatronLlm()
