"""Laying out a Hugging Face folder, or an adapter's."""

import os

from ckptjobs.core.errors import Difference, log, natural
from ckptjobs.core.plan import Plan, alone, json_file
from ckptjobs.core.reader import Reader
from ckptjobs.core.values import gap
from ckptjobs.formats import safetensors_file
from ckptjobs.models import fp8
from ckptjobs.trainers.huggingface import folder, loading
from ckptjobs.trainers.huggingface.export import Export
from ckptjobs.trainers.huggingface.spellings import needs_version_5


def plan(model: Export, max_shard_size: int) -> Plan:
    origin, weights = model.origin, model.state.weights
    details = dict(model.details)
    if model.is_adapter:
        files = [safetensors_file.file(folder.ADAPTER_WEIGHTS, weights), json_file(folder.ADAPTER_CONFIG, model.config)]
        return Plan(model.source, alone(files), folder.FILES, [origin.folder], details)
    if os.path.abspath(origin.folder) == model.source.path:
        loading.require_own_config(weights, origin, model.dropped)
    elif not origin.model.is_saved_by_trainer:
        details = {"origin": origin.model.address} | details
    if needs_version_5(model.config):
        log.info("load the output with transformers 5: version 4 would pass over its config's rope_parameters")
    unchanged = model.config == origin.config
    config = origin.model.config_file() if unchanged else json_file(folder.CONFIG, model.config)
    side_files = origin.model.side_files()
    if origin.model.quantized and origin.packed.isdisjoint(weights) and not model.config.get("quantization_config"):
        side_files = [file for file in side_files if file.name not in folder.QUANTIZER_FILES]
    files = [*folder.weight_shards(weights, max_shard_size), config, *side_files]
    return Plan(model.source, alone(files), folder.FILES, [origin.folder], details)


def require_same(model: Export) -> None:
    """Raise `Difference` unless each tensor has the values of the origin's."""
    origin, weights = model.origin, model.state.weights
    stored = origin.model.require_tensors("--check-same needs them")
    if not model.config.get("quantization_config"):
        stored = fp8.dequantized(stored, origin.config, origin.name)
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
