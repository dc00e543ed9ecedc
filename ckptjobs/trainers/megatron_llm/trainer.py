"""Megatron-LLM's entry in the registry."""

from ckptjobs import storage
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.training.state import State
from ckptjobs.trainers.megatron_llm import files, huggingface, model
from ckptjobs.trainers.save import TRACKER, Save
from ckptjobs.trainers.trainer import Checkpoint, Description, Selection, Trainer


class MegatronLlmCheckpoint(Checkpoint):
    def __init__(self, save: Save) -> None:
        super().__init__(save, "megatron-llm")
        self.files = files.read(save)

    def _read_state(self) -> State:
        return model.state(self.files, self.save.folder)

    def trained_vocab_size(self, run: RunFiles, origin_size: int) -> int | None:
        """Rows past the tokenizer's words are padding."""
        return max(run.tokenizer.least_size if run.tokenizer else 0, origin_size)

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        return huggingface.find(self.selected(selection), self.files, self.save, origin, selection)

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
    options = frozenset()
    trackers = (TRACKER,)
    needs_tracker = True

    def job_for(self, save: Save, has_origin: bool = True) -> str:
        """Going to Hugging Face needs an origin. Falcon and GPT, which have no gate, cannot go there."""
        first = files.first_rank(save)
        return "convert" if has_origin and first and first.args.get("glu_activation") else "permute-qkv"

    def weight_files(self, save: Save) -> list[str]:
        return files.rank_files(save)

    def recognises(self, save: Save) -> bool:
        return any(files.signs(save))

    def read(self, save: Save) -> MegatronLlmCheckpoint:
        return MegatronLlmCheckpoint(save)


MEGATRON_LLM = MegatronLlm()
