"""The model that a peft adapter was trained on: the base that its config names, with the run's head and vocabulary."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptjobs.core.errors import Refusal, log
from ckptjobs.hf.config import text_section
from ckptjobs.hf.edited import EditedModel
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin, open_model
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights import adapter_config
from ckptjobs.hf.weights.adapter_config import LoraChoice
from ckptjobs.models import lora
from ckptjobs.models.quantization.names import module_of
from ckptjobs.models.training.state import Tensors
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import read_json

_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_WEIGHT = r"(\.token_adapter)?(\.base_layer|\.modules_to_save(\.[^.]+)?)?\.weight"
_TASK_HEAD = re.compile(rf"(.*\.)?(score|qa_outputs|classifier(\.out_proj)?|classification_head\.out_proj){_WEIGHT}")
_VOCABULARY = re.compile(rf"(.*\.)?(embed_(tokens|in|out)|wte|(word|tok)_embeddings|shared|lm_head){_WEIGHT}")
_NAME_THE_ORIGIN = "Pass --origin-hf-dir: the model that training began from."


def _rows(tensors: Tensors, names: re.Pattern[str]) -> set[int]:
    return {tensor.shape[0] for name, tensor in tensors.items() if tensor.ndim == 2 and names.fullmatch(name)}


class AdapterBase:
    """What a save with LoRA weights says of the model under them."""

    def __init__(self, tensors: Tensors, surroundings: Sequence[Location], run: RunFiles, choice: LoraChoice) -> None:
        self.tensors, self.surroundings, self._run, self._mode = tensors, surroundings, run, choice.mode
        self.path = choice.config or adapter_config.locate(surroundings, lora.adapter_names(tensors))
        self.config = read_json(self.path) if self.path else {}

    @property
    def _name(self) -> str | None:
        name = self.config.get("base_model_name_or_path")
        return name if name and isinstance(name, str) else None

    def revision_of(self, name: str) -> str | None:
        """The Hub's revision that was trained on, if `name` is the base."""
        revision = self.config.get("revision")
        return revision if name == self._name and isinstance(revision, str) else None

    def instead_of(self, saved: ModelFolder | None) -> ModelFolder | None:
        """The base that the config names, unless the model that the trainer `saved` has all that is needed.

        A relative path starts at the working folder, as it does for peft.
        """
        needs_weights = lora.lacks_base(self.tensors) == (self._mode == "merge")  # to merge into, or to compare with
        if self.path is None or self._name is None or (saved and (saved.headers or not needs_weights)):
            return saved
        try:
            model = open_model(self._name, self.revision_of(self._name))
            _ = model.config
        except Refusal as refusal:
            cause = f"it names {self._name:.200} as the base, but {refusal.cause}"
            raise Refusal(self.path, cause, _NAME_THE_ORIGIN) from None
        log.info("the origin is %s, which %s names", model.name, self.path)
        return model

    def vocab_size(self, base: ModelFolder) -> int | None:
        """peft saves the embeddings that a run has resized, and no config."""
        stated = text_section(base.config).get("vocab_size")
        rows = _rows(self.tensors, _VOCABULARY) - {stated}
        if len(rows) != 1 or type(stated) is not int or rows <= _rows(base.headers, _VOCABULARY):
            return None
        [size] = rows
        log.info("vocab_size is %d in the run and %d in %s, so the output has %d", size, stated, base.name, size)
        return size

    def _head_class_suffix(self) -> str | None:
        mapping = self.config.get("auto_mapping")
        trained_class = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
        by_class = next(filter(trained_class.endswith, _TASKS.values()), None)
        return _TASKS.get(str(self.config.get("task_type")), by_class)

    def with_task_head(self, origin: Origin) -> Origin:
        """A reward model or a classifier is trained on a base that has another head, or none."""
        suffix = self._head_class_suffix()
        if suffix is None:
            return origin
        rows, stated = _rows(self.tensors, _TASK_HEAD), origin.config
        has_such_a_head = str((stated.get("architectures") or [""])[0]).endswith(suffix)
        if has_such_a_head and rows <= _rows(origin.headers, _TASK_HEAD):
            return origin
        if len(rows) != 1:
            cause = f"it is for a model {suffix}, but neither the save nor {origin.name} has that model's head"
            fix = "Pass --origin-hf-dir: the model with the head that the run used."
            raise Refusal(self.path or self.surroundings[0], cause, fix)
        from ckptjobs.hf.modeling.architecture import class_for_task

        config = copy.deepcopy(stated) | self._task_settings(stated, *rows)
        if not has_such_a_head:
            config["architectures"] = [class_for_task(origin.model, suffix)]
        if "pad_token_id" in config and "pad_token_id" in text_section(config):
            text_section(config)["pad_token_id"] = config["pad_token_id"]
        log.info("the run trained a head with %d outputs, so the output is a %s", *rows, config["architectures"][0])
        return origin.with_model(EditedModel(origin.model, config, _names_under(config, origin)))

    def _task_settings(self, stated: Mapping[str, Any], outputs: int) -> dict[str, Any]:
        """The labels, and the padding token, by which such a model finds each text's last token."""
        saved, tokenizer = self._run.model, self._run.tokenizer
        run = saved.config if saved else {}
        named = (config.get("id2label") for config in (run, stated))
        labels = next((found for found in named if isinstance(found, dict) and len(found) == outputs), None)
        labels = labels or {str(number): f"LABEL_{number}" for number in range(outputs)}
        settings: dict[str, Any] = {"id2label": labels}
        settings["label2id"] = {str(label): number for number, label in enumerate(labels.values())}
        if "num_labels" in stated:
            settings["num_labels"] = outputs
        padding = run.get("pad_token_id")
        if padding is None and tokenizer:
            padding = tokenizer.special_ids()["pad_token_id"]
        known = {"pad_token_id": padding, "problem_type": run.get("problem_type")}
        return settings | {key: value for key, value in known.items() if value is not None}


def _names_under(config: dict[str, Any], origin: Origin) -> dict[str, str]:
    """Each of the origin's tensors that the model of this config has too -> its name on disk there."""
    model = origin.with_model(EditedModel(origin.model, config, {})).require_architecture()
    loaded = {name: model.memory_name(name) for name in origin.headers}
    gone = {name for name, ours in loaded.items() if ours not in model.in_memory} - origin.packed
    gone_modules = set(map(module_of, gone))
    gone.update(name for name in origin.packed if module_of(name) in gone_modules)
    # An origin that was saved without any head lacks the prefix that a model with one has.
    return {name: ours if ours.endswith(f".{name}") else name for name, ours in loaded.items() if name not in gone}
