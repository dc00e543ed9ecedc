"""Convert a Hugging Face model to a Megatron checkpoint, and print the flags to train it with."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Folder, Texts
from ckptjobs.core.plan import Plan
from ckptjobs.core.values import same_bits
from ckptjobs.formats import hf, origins, runs
from ckptjobs.formats.megatron import names, writer
from ckptjobs.formats.megatron.checkpoint import Format, Target
from ckptjobs.jobs.shared.hf_target import is_derived
from ckptjobs.jobs.shared.megatron_model import refuse_strangers
from ckptjobs.jobs.shared.megatron_output import MegatronOutputOptions
from ckptjobs.layouts import fp8
from ckptjobs.layouts.config import Config
from ckptjobs.layouts.families import family_of
from ckptjobs.layouts.family import Family
from ckptjobs.layouts.megatron_args import Args, beyond_flags, model_args
from ckptjobs.layouts.megatron_shapes import model_shapes, require_shapes

# Megatron compares these with its own on loading, or reads them, whatever the model.
_ALWAYS_SAVED = {
    "add_position_embedding": True,
    "make_vocab_size_divisible_by": 128,
    "tokenizer_type": "HuggingFaceTokenizer",
    "data_parallel_random_init": False,
}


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


def _canonical(stored: Mapping[str, Lazy], family: Family, config: Config, args: Args) -> dict[str, Lazy]:
    """Exactly the tensors that Megatron will build from `args`."""
    where = config.where
    tensors, left = family.to_megatron(stored, config, where)
    mtp_layers = names.layer_count(tensors, "mtp")
    for name, source in family.copies(config, mtp_layers).items():
        original = stored.get(source, tensors.get(names.EMBEDDING))
        if name in left and original and same_bits(left[name], original):
            del left[name]
    refuse_strangers([name for name, t in left.items() if not is_derived(name, t)], stored, family, where)
    tied = None if args["untie_embeddings_and_output_weights"] else tensors.pop(names.OUTPUT, None)
    if tied and not same_bits(tensors.setdefault(names.EMBEDDING, tied), tied):
        raise config.refuse("tie_word_embeddings is true, but lm_head.weight differs from the embeddings")

    shapes = model_shapes(family, config, args, mtp_layers)
    require_shapes(tensors, shapes, where, config)
    if missing := sorted(shapes.keys() - tensors.keys(), key=natural):
        cause = f"its config calls for tensors that it lacks, in Megatron's names {some(missing)}"
        raise Refusal(where, cause, "Use the whole model, with its own config.")
    if spare := [name for name in tensors if name not in shapes and not name.startswith(names.TOWERS)]:
        raise Refusal(where, f"no Megatron model of this config has {some(spare)}", "Use the model's own config.")
    return tensors


def _precision(tensors: Mapping[str, Lazy]) -> dict[str, Any]:
    dtype = tensors[names.EMBEDDING].dtype.name
    return {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}


def plan(options: Options) -> Plan:
    source = runs.at(options.input_dir).source()
    model = origins.open_model(options.input_dir)
    family, config = family_of(model.config, model.name)
    args = model_args(family, config)
    stored = _unquantized(model, model.require_tensors("there is nothing to convert"))
    dropped = sorted((n for n in stored if any(fnmatchcase(n, pattern) for pattern in options.drop)), key=natural)
    for name in dropped:
        del stored[name]
    tensors = _canonical(stored, family, config, args)
    args |= {"mtp_num_layers": names.layer_count(tensors, "mtp") or None, **_precision(tensors)}
    for what in beyond_flags(family, config):
        log.warning("the printed flags do not describe the model's %s", what)

    engine = options.transformer_impl != "local"
    has_tower = any(name.startswith(names.TOWERS) for name in tensors)
    args |= family.tower_args if has_tower else {}
    spelling = names.Spelling(engine, grouped=engine, prefix=names.LANGUAGE_MODEL * has_tower)
    target = Target(options.format, options.degrees(tensors), spelling)
    written = writer.write(tensors, _ALWAYS_SAVED | args, target, options.input_dir)
    advice = options.advice("Train it with these flags:", args | written.layout)
    return Plan(source, written.units, writer.FILES, details={"dropped": dropped} if dropped else {}, advice=advice)
