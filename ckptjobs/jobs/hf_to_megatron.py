"""Convert a Hugging Face model to a Megatron checkpoint, and print the flags to train it with."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from ckptjobs.core.errors import Refusal, natural
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Folder, Texts
from ckptjobs.core.plan import Plan
from ckptjobs.jobs.options import MegatronOutputOptions
from ckptjobs.models import fp8
from ckptjobs.trainers import runs
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface import origins
from ckptjobs.trainers.megatron import names, writer
from ckptjobs.trainers.megatron.checkpoint import Format, Target
from ckptjobs.trainers.megatron.huggingface import ALWAYS_SAVED, from_hf


class Options(MegatronOutputOptions):
    input_dir: Folder
    """The Hugging Face model's folder."""
    format: Format = "torch_dist"
    """torch_dist, which Megatron loads at any degrees, or legacy, which it calls torch."""
    drop: Texts = ()
    """Leave out the tensors that match this shell pattern, such as a vision tower's. Repeatable."""


def _unquantized(model: hf.Model, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    settings = model.config.get("quantization_config")
    if isinstance(settings, dict) and (method := settings.get("quant_method")) != "fp8":
        cause = f"it is quantised by {method!s:.50}, and only block FP8 can be undone here"
        raise Refusal(model.name, cause, "Use the model's bfloat16 weights.")
    return fp8.dequantized(tensors, model.config, model.name)


def plan(options: Options) -> Plan:
    source = runs.at(options.input_dir).source()
    model = origins.open_model(options.input_dir)
    stored = _unquantized(model, model.require_tensors("there is nothing to convert"))
    dropped = sorted((n for n in stored if any(fnmatchcase(n, pattern) for pattern in options.drop)), key=natural)
    for name in dropped:
        del stored[name]
    imported = from_hf(stored, model.config, model.name)
    engine = options.transformer_impl != "local"
    spelling = names.Spelling(engine, grouped=engine, prefix=imported.prefix)
    target = Target(options.format, options.degrees(imported.tensors), spelling, family=imported.model.family)
    written = writer.write(imported.tensors, ALWAYS_SAVED | imported.args, target, options.input_dir)
    advice = options.advice("Train it with these flags:", imported.args | written.layout)
    return Plan(source, written.units, writer.FILES, details={"dropped": dropped} if dropped else {}, advice=advice)
