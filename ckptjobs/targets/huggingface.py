"""Laying out a Hugging Face folder, or an adapter's."""

import copy
from dataclasses import replace
from functools import partial

from ckptjobs.core.errors import Difference, log, natural
from ckptjobs.engine.plan import Figures, File, Plan, alone, json_file
from ckptjobs.formats import safetensors_file
from ckptjobs.hf import file_names, folder, tokenizer, version_4_keys
from ckptjobs.hf.config import set_token_ids, text_section
from ckptjobs.hf.quantization import comparing
from ckptjobs.hf.quantization.quantizing import Quantization
from ckptjobs.hf.run_files import Content, SideFiles
from ckptjobs.hf.weights import loading
from ckptjobs.models.quantization import error_report
from ckptjobs.models.training.state import Tensors
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.target import Target
from ckptjobs.storage.location import absolute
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
    plain = model.quantization.before if model.quantization else weights
    if not allow_missing_weights:
        loading.require_whole(plain, origin, model.dropped, model.source.path)
    if str(absolute(origin.folder)) == model.source.path:
        loading.require_own_config(plain, origin, model.dropped)
    elif not origin.model.is_saved_by_trainer:
        details = {"origin": origin.model.address} | details

    side = SideFiles(model.run, origin)
    side.require_rows_for_tokens(text_section(model.config).get("vocab_size"))
    if side.from_run and not origin.model.is_saved_by_trainer:
        log.info("taken from the run, which differs from %s in: %s", origin.name, "; ".join(side.from_run))
        details["taken_from_run"] = side.from_run
    if not tokenizer.is_among(list(side.files)) and "vocab_size" in text_section(model.config):
        log.info("the output has no tokenizer, as neither the run nor the origin has one. --tokenizer would add one")
    if origin.model.quantized and (not model.is_quantized or (model.quantization and model.quantization.settings)):
        side.files = {name: content for name, content in side.files.items() if name not in file_names.QUANTIZER_FILES}
    config = copy.deepcopy(model.config)
    set_token_ids(config, side.token_ids)
    version_4_keys.add_rotary_keys(config)
    config_file = origin.model.config_file() if config == origin.config else json_file(file_names.CONFIG, config)
    return _with_side_files(model, [*folder.weight_shards(weights, max_shard_size), config_file], side.files, details)


def _require_same(model: TrainedModel) -> None:
    """Raise `Difference` unless each tensor has the values of the origin's."""
    origin, weights = model.origin, model.state.weights
    stored: Tensors = origin.model.require_tensors("--check-same needs them")
    if model.quantization and model.quantization.settings:
        weights = model.quantization.before
    if origin.packed.isdisjoint(weights):
        stored = comparing.dequantized_like(weights, origin)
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


def _with_errors(plan: Plan, quantization: Quantization) -> Plan:
    """A weight's error is measured by whichever process writes its codes."""
    encoders = {encoder.codes_name: encoder for encoder in quantization.encoders.values()}

    def errors_in(file: File) -> Figures:
        written = (encoders[name] for name in file.tensor_names().values() if name in encoders)
        return {encoder.bands.name: encoder.squares() for encoder in written}

    files = (replace(file, figures=partial(errors_in, file)) for file in plan.files)
    return replace(plan, units=alone(files), measure=error_report.measurement) if encoders else plan


class HuggingFaceFolder(Target):
    name = "hf"
    description = "a Hugging Face folder"
    options = frozenset(
        {"max_shard_size", "quantize", "quantize_like_origin", "keep_precision", "carry", "allow_missing_weights"}
    )
    is_served = True

    def plan(self, model: TrainedModel, conversion: Conversion) -> Plan:
        if conversion.check_same:
            _require_same(model)
        plan = _plan(model, conversion.max_shard_size, conversion.allow_missing_weights)
        if model.quantization is None:
            return plan
        return replace(_with_errors(plan, model.quantization), overview=model.quantization.overview)


HUGGING_FACE_FOLDER = HuggingFaceFolder()
