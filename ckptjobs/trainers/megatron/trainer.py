"""Megatron Core and the trainers built on it, as a source."""

from collections.abc import Iterable
from dataclasses import replace

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.formats import dcp
from ckptjobs.hf.derived import DerivedModel
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.families import named
from ckptjobs.models.training.adam import Optimizer
from ckptjobs.models.training.state import State
from ckptjobs.storage.sources import SourceFile
from ckptjobs.tensors.dtypes import BY_NAME
from ckptjobs.tensors.lazy import zeros
from ckptjobs.trainers.megatron import dist, huggingface, legacy, lora, names, without_origin
from ckptjobs.trainers.megatron.checkpoint import count_in
from ckptjobs.trainers.megatron_llm import files as megatron_llm
from ckptjobs.trainers.save import TRACKER, Save
from ckptjobs.trainers.trainer import Checkpoint, Description, Selection, Trainer

_INDEX_SIGNS = (b"embedding.word_embeddings.weight", b"decoder.layers.")


class MegatronCheckpoint(Checkpoint):
    def __init__(self, save: Save) -> None:
        self.files = _open(save)
        super().__init__(save, self.files.format)

    @property
    def has_lora(self) -> bool:
        return lora.is_among(self.files.saved_names())

    def _read_state(self) -> State:
        weights = huggingface.tensors(self.files)
        return State(weights, list(self.files.replicas.values()) if isinstance(self.files, legacy.Legacy) else ())

    def read_optimizer(self) -> Optimizer:
        return huggingface.optimizer_of(self.files)

    def describe(self) -> Description:
        return Description(model=self.state.weights, **huggingface.describe(self.files))

    def trained_vocab_size(self, run: RunFiles, origin_size: int) -> int | None:
        """Rows past the run's words are padding, so a run with fewer words keeps the origin's number."""
        if self.has_lora and not any(name.endswith(names.EMBEDDING) for name in self.files.saved_names()):
            return None
        words = count_in(self.files.args, "vocab_size", self.files.folder) or 0
        return max(words, run.tokenizer.least_size if run.tokenizer else 0, origin_size)

    def derived_model(self, selection: Selection, vocab_size: int | None) -> ModelFolder:
        if self.has_lora:
            cause = "it holds LoRA weights, which need the model that they adapt"
            raise Refusal(self.save.folder, cause, "Use `ckptjobs convert` with --origin-hf-dir and --lora.")
        tokenizer = self.run_files(selection).tokenizer
        model, config = without_origin.derive_config(
            self.files,
            family=selection.family or (named(selection.model_type, "--model-type") if selection.model_type else None),
            flags=selection.megatron_flags,
            vocab_size=vocab_size,
            tokens=tokenizer.size if tokenizer else None,
            skip=selection.drop.match,
        )
        if selection.model_type:
            config["model_type"] = selection.model_type
        if tokenizer and (tokenizer.size or 0) > config["vocab_size"]:
            cause = f"it has {tokenizer.size} tokens, but the vocabulary is to have {config['vocab_size']} rows"
            raise Refusal(tokenizer.folder, cause, "Leave out --vocab-size, or name the tokenizer that was trained.")
        headers = {name: zeros(BY_NAME[config["dtype"]], shape) for name, shape in model.hf_shapes.items()}
        return DerivedModel(config, headers, tokenizer, self.save.folder)

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        dropped = []

        def skip(name: str) -> bool:
            if selection.drop.match(name):
                dropped.append(name)
                return True
            return False

        if self.has_lora:
            return replace(lora.find(self.files, origin, selection, skip), dropped=dropped)
        converted = huggingface.convert(
            self.files,
            origin.config,
            origin.name,
            on_disk=origin.plain_headers,
            flags=selection.megatron_flags,
            vocab_size=origin.vocab_size,
            skip=skip,
            family=selection.family,
            glu_rows=selection.glu_rows,
            with_optimizer=selection.optimizer,
        )
        return Found(
            State(converted.tensors, optimizer=converted.optimizer),
            unbuilt=converted.mtp,
            dropped=dropped,
            differences=converted.differences,
            details=converted.details,
        )


def _open(save: Save) -> dist.Distributed | legacy.Legacy:
    """Headers alone. The files tell the format, since `args` may not."""
    if dist.BACKENDS in save.names or dcp.is_among(save.names):
        return dist.Distributed(save.folder)
    if any(map(legacy.RANK_FOLDER.fullmatch, save.names)):
        return legacy.Legacy(save.folder, save.names)
    cause = f"this is no Megatron checkpoint, or its save did not finish: it holds {some(save.names) or 'nothing'}"
    raise Refusal(save.folder, cause, "Name the folder that Megatron's --save was given, or one finished iteration.")


def _holds(save: Save, name: str, signs: Iterable[bytes]) -> bool:
    if name not in save.names:
        return False
    data = SourceFile(save.folder / name).whole(limits.PICKLE_BYTES)
    return all(sign in data for sign in signs)


class Megatron(Trainer):
    name = "Megatron"
    options = frozenset(
        {"megatron_flags", "model_type", "glu_rows", "family", "transformer_impl", "lora", "lora_alpha"}
    )
    save_names = ("iter_([0-9]{1,18})",)
    trackers = (TRACKER,)
    needs_tracker = True
    index_files = (r".*run_config\.yaml",)

    def weight_files(self, save: Save) -> list[str]:
        return megatron_llm.rank_files(save)

    def recognises(self, save: Save) -> bool:
        if any(map(legacy.RANK_FOLDER.fullmatch, save.names)):
            return not all(megatron_llm.signs(save))
        return _holds(save, dist.BACKENDS, [b"sharded_backend"]) or _holds(save, dcp.INDEX, _INDEX_SIGNS)

    def read(self, save: Save) -> MegatronCheckpoint:
        return MegatronCheckpoint(save)


MEGATRON = Megatron()
