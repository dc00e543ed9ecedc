"""Laying out a Hugging Face folder, or an adapter's."""

import copy

from ckptjobs.core.errors import Difference, log, natural
from ckptjobs.engine.plan import File, Plan, alone, json_file
from ckptjobs.formats import safetensors_file
from ckptjobs.hf import file_names, folder, tokenizer, version_4_keys
from ckptjobs.hf.config import set_token_ids, text_section
from ckptjobs.hf.run_files import Content, SideFiles
from ckptjobs.hf.weights import loading
from ckptjobs.models.quantization import fp8
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.target import Target
from ckptjobs.storage.location import absolute
from ckptjobs.tensors.dtypes import FLOAT32
from ckptjobs.tensors.reader import Reader
from ckptjobs.tensors.stored import whole_file
from ckptjobs.tensors.values import gap


def _file(name: str, content: Content) -> File:
    if isinstance(content, dict):
        return json_file(name, content)
    if isinstance(content, str):
        return File(name, [content.encode()])
    return (
        safetensors_file.copied(name, content) if name.endswith(".safetensors") else File(name, [whole_file(content)])
    )


def _with_side_files(
    model: TrainedModel, files: list[File], beside: dict[str, Content], details: dict[str, object]
) -> Plan:
    beside = {**beside, **model.carried}
    files += (_file(name, beside[name]) for name in sorted(beside, key=natural))
    if model.carried:
        details["carried"] = sorted(model.carried, key=natural)
    return Plan(model.source, alone(files), folder.FILES, [model.origin.folder], details)


def _plan(model: TrainedModel, max_shard_size: int, allow_missing_weights: bool) -> Plan:
    origin, weights = model.origin, model.state.weights
    details = dict(model.details)
    if model.is_adapter:
        files = [
            safetensors_file.file(file_names.ADAPTER_WEIGHTS, weights),
            json_file(file_names.ADAPTER_CONFIG, model.config),
        ]
        return _with_side_files(model, files, dict(model.run.files), details)
    if not allow_missing_weights:
        loading.require_whole(weights, origin, model.dropped, model.source.path)
    if str(absolute(origin.folder)) == model.source.path:
        loading.require_own_config(weights, origin, model.dropped)
    elif not origin.model.is_saved_by_trainer:
        details = {"origin": origin.model.address} | details

    side = SideFiles(model.run, origin)
    side.require_rows_for_tokens(text_section(model.config).get("vocab_size"))
    if side.from_run and not origin.model.is_saved_by_trainer:
        log.info("taken from the run, which differs from %s in: %s", origin.name, "; ".join(side.from_run))
        details["taken_from_run"] = side.from_run
    if not tokenizer.is_among(list(side.files)) and "vocab_size" in text_section(model.config):
        log.info("the output has no tokenizer, as neither the run nor the origin has one. --tokenizer would add one")
    if origin.model.quantized and origin.packed.isdisjoint(weights) and not fp8.settings_of(model.config):
        side.files = {name: content for name, content in side.files.items() if name not in file_names.QUANTIZER_FILES}
    config = copy.deepcopy(model.config)
    set_token_ids(config, side.token_ids)
    version_4_keys.add_rotary_keys(config)
    config_file = origin.model.config_file() if config == origin.config else json_file(file_names.CONFIG, config)
    return _with_side_files(model, [*folder.weight_shards(weights, max_shard_size), config_file], side.files, details)


def _require_same(model: TrainedModel) -> None:
    """Raise `Difference` unless each tensor has the values of the origin's."""
    origin, weights = model.origin, model.state.weights
    stored = origin.model.require_tensors("--check-same needs them")
    if not fp8.settings_of(model.config):
        stored = fp8.dequantized(stored, origin.config, origin.name, FLOAT32, like=weights)
    lines = []
    with Reader() as reader:
        for name in sorted(weights, key=natural):
            ours, theirs = weights[name], stored.get(name)
            if theirs is None or theirs.shape != ours.shape:
                lines.append(f"{name}: {ours}, but the origin has {theirs or 'none'}")
            elif (found := gap(ours, theirs, reader)).count:
                lines.append(f"{name}: {found.count} values differ, by up to {found.largest:.3g}")
    if lines:
        heading = f"{len(lines)} of {len(weights)} tensors differ from {origin.name}, so nothing was written:"
        raise Difference("\n  ".join([heading, *lines]))
    log.info("all %d tensors equal those of %s", len(weights), origin.name)


class HuggingFaceFolder(Target):
    name = "hf"
    description = "a Hugging Face folder"
    options = frozenset({"max_shard_size", "quantize_like_origin", "carry", "allow_missing_weights"})
    is_served = True

    def plan(self, model: TrainedModel, conversion: Conversion) -> Plan:
        if conversion.check_same:
            _require_same(model)
        return _plan(model, conversion.max_shard_size, conversion.allow_missing_weights)


HUGGING_FACE_FOLDER = HuggingFaceFolder()
