"""A Megatron checkpoint as a model: its tensors under Megatron's names, or under a Hugging Face config's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.patterns import as_flags
from ckptjobs.hf.origin import is_derived
from ckptjobs.models import outline
from ckptjobs.models.families import START_A_FAMILY, family_of
from ckptjobs.models.family import Family
from ckptjobs.models.model import Args, Model, Tensors
from ckptjobs.models.moves import shifts_exactly
from ckptjobs.models.training.adam import WEIGHTS_ALONE, Optimizer
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.values import same_bits
from ckptjobs.trainers.megatron import arguments, checks, interleaving, names, padding, run_config
from ckptjobs.trainers.megatron.checkpoint import MegatronFiles, Skip, count_in
from ckptjobs.trainers.megatron.names import EMBEDDING, OUTPUT
from ckptjobs.trainers.megatron.optimizer.reading import SavedOptimizer

# Megatron compares these with its own on loading, or reads them, whatever the model.
ALWAYS_SAVED = {
    "add_position_embedding": True,
    "make_vocab_size_divisible_by": 128,
    "tokenizer_type": "HuggingFaceTokenizer",
    "data_parallel_random_init": False,
}


def describe(checkpoint: MegatronFiles) -> dict[str, Any]:
    """From headers alone. A degree is None where the checkpoint does not say, and the family is a guess."""
    return {
        "format": checkpoint.format,
        **{name: getattr(checkpoint.degrees, name, None) for name in ("tp", "pp", "ep")},
        "family": outline.guess(names.patterns(checkpoint.saved_names())),
        "optimizer_bytes": checkpoint.optimizer_bytes(),
    }


def tensors(checkpoint: MegatronFiles) -> Tensors:
    """Whole tensors under the canonical names, the same for all formats and degrees."""
    return _unpadded(checkpoint.weights(), checkpoint)


def optimizer_of(checkpoint: MegatronFiles) -> Optimizer:
    """Under the names, and in the shapes, of `tensors`."""
    saved = SavedOptimizer(checkpoint).read(checkpoint.weights())
    return saved.rearranged(lambda slot: _unpadded(slot, checkpoint))


def _unpadded(padded: Mapping[str, Lazy], checkpoint: MegatronFiles) -> Tensors:
    weights = dict(padded)
    words = count_in(checkpoint.args, "vocab_size", checkpoint.folder)
    for name in weights.keys() & {EMBEDDING, OUTPUT}:
        if words and weights[name].shape[:1] > (words,):
            weights[name] = weights[name].narrow(0, 0, words)
    return weights


@dataclass(frozen=True)
class Converted:
    tensors: Tensors
    mtp: set[str]
    """The names of multi-token-prediction layers' tensors, which transformers does not build."""
    model: Model
    """`to_hf` moves any other tensors of the weights' names and shapes by it, such as an optimizer's."""
    differences: list[str]
    """Settings of the run that the config does not have, though the weights would fit it."""
    details: dict[str, object]
    """For the receipt."""
    optimizer: Optimizer | None = None


def convert(
    checkpoint: MegatronFiles,
    hf_config: Mapping[str, Any],
    origin: str,
    *,
    on_disk: Mapping[str, Lazy] | None = None,
    flags: Mapping[str, Any] | None = None,
    vocab_size: int | None = None,
    skip: Skip = lambda name: False,
    family: Family | None = None,
    glu_rows: interleaving.GluRows | None = None,
    with_optimizer: bool = False,
) -> Converted:
    """`on_disk` are the origin's tensors, which choose between ways of storing one, such as stacked experts.

    `family` is a user's own. By default it is the one of the config's `model_type`.
    """
    family, config = family_of(hf_config, origin, family)
    where, on_disk = str(checkpoint.folder), on_disk or {}
    layout = Model(family, config, megatron_names=names.patterns(checkpoint.saved_names()))
    saved = checkpoint.weights_as_saved(skip, family, layout.args)
    weights = interleaving.in_halves(saved, checkpoint, flags or {}, glu_rows)
    model = Model(
        family,
        config,
        megatron_names=names.patterns(weights),
        argument_names=checkpoint.args,
        on_disk=on_disk,
        mtp_layers=names.mtp_count(weights),
        vocab_size=vocab_size,
    )
    differences = _require_same_model(checkpoint, weights, model, flags or {})
    if not vocab_size and EMBEDDING in weights:
        padding.require_untrained(weights[EMBEDDING], model.args["vocab_size"], checkpoint, origin)
    made = to_hf(model, weights, where, on_disk, "--vocab-size" if vocab_size else origin)
    of_mtp = [move for layer in model.mtp for move in layer]
    mtp = made.keys() & {*model.copies(mtp=True), *(name for move in of_mtp for name in move.hf_shapes)}
    lacking = [name for move in of_mtp for name in move.megatron_shapes if name not in weights]
    if lacking and mtp.isdisjoint(on_disk):  # else the origin's names will show what is missing
        raise Refusal(where, f"its MTP layers lack {some(lacking)}", "To leave the layers out, add --drop 'mtp.*'.")

    def moved(tensors: Mapping[str, Lazy]) -> Tensors:
        return to_hf(model, interleaving.in_halves(tensors, checkpoint, flags or {}, glu_rows), where, on_disk)

    optimizer = None
    if with_optimizer:
        require_only_moves(model, where)
        optimizer = SavedOptimizer(checkpoint).read(saved, family).rearranged(moved)
    return Converted(made, mtp, model, differences, computed(model, weights), optimizer)


def require_only_moves(model: Model, where: str) -> None:
    """For an optimizer's state, which is moved by the weights' rules."""
    if shifted := [name for move in model.moves if move.minus_one for name in move.hf_shapes]:
        cause = (
            f"the {model.family.name} family computes {some(shifted, 2)} rather than moving it, as Megatron stores "
            "such norms less 1, so their masters cannot arrive bit for bit"
        )
        raise Refusal(where, cause, f"Move the run within its own trainer. Or: {WEIGHTS_ALONE}")


def computed(model: Model, sources: Mapping[str, Lazy], to_megatron: bool = False) -> dict[str, object]:
    """For the receipt: each tensor that is no copy of its source, how it was made, and whether that lost anything."""
    made = {}
    for move in model.moves:
        for ours, theirs in zip(move.megatron.tensors, move.hf.tensors, strict=False) if move.minus_one else ():
            source, name, amount = (theirs, ours, -1) if to_megatron else (ours, theirs, 1)
            if source in sources:
                made[name] = {"as": f"{source} {amount:+} in float32", "exact": shifts_exactly(sources[source], amount)}
    if made:
        rounded = sum(1 for entry in made.values() if not entry["exact"])
        log.info("%d norms are shifted by 1 and written in float32; that rounds %d of them", len(made), rounded)
    return {"computed": made} if made else {}


def compare_args(checkpoint: MegatronFiles, expected: Args, model: Model, flags: Mapping[str, Any]) -> list[str]:
    """Refuse the settings that give the weights another meaning, and list the others that differ."""
    where, origin = str(checkpoint.folder), model.config.where
    has_args = checkpoint.args.keys() >= set(checks.SIZES)
    is_bridges = run_config.BUILT_BY in checkpoint.args  # its providers have names of their own for some settings
    differences = checks.check(checkpoint.args, expected, where, origin, may_be_whole=not is_bridges)
    differences += checks.check(flags, expected, "the command line", origin, may_be_whole=not has_args)
    differences += [f"Megatron does not compute its {what}" for what in model.beyond_flags()]
    if model.family.caveat and not run_config.names_builder(checkpoint.args, model.family.built_by):
        differences.append(model.family.caveat)
    return differences


def _require_same_model(
    checkpoint: MegatronFiles, weights: Mapping[str, Lazy], model: Model, flags: Mapping[str, Any]
) -> list[str]:
    where, origin = str(checkpoint.folder), model.config.where
    expected = dict(model.args)
    if OUTPUT in weights and OUTPUT not in model.megatron_shapes:
        del expected["untie_embeddings_and_output_weights"]  # its bits will tell whether it is a copy
    differences = compare_args(checkpoint, expected, model, flags)
    layers, wanted = names.layer_count(weights), names.layer_count(model.megatron_shapes)
    if layers != wanted:
        cause = f"it has {layers} layers, but {origin} calls for {wanted}"
        raise Refusal(where, cause, "Name the origin that this model was trained from.")
    return differences


def to_hf(
    model: Model, canonical: Mapping[str, Lazy], where: str, on_disk: Collection[str] = (), asker: str = "the config"
) -> Tensors:
    """Trim the vocabulary to the size that `asker` gave, and move every tensor. None may be left over."""
    trimmed = _trimmed(canonical, model.args["vocab_size"], asker, where)
    made, left = model.to_hf(trimmed, where)
    if OUTPUT in left:  # the config ties it, and whoever writes the model compares the two
        made[model.head_name] = left.pop(OUTPUT)
    _require_known_names(left, trimmed, model, where)
    _refuse_strangers(left, trimmed, model.family, where)
    made |= {name: trimmed[original] for name, original in model.copies(mtp=False).items() if original in trimmed}
    for name, original in model.copies(mtp=True).items():
        tensor = trimmed.get(original, trimmed.get(EMBEDDING))
        if name in on_disk and tensor is not None:
            made[name] = tensor
    return made


def _trimmed(weights: Mapping[str, Lazy], words: int, asker: str, where: str) -> Tensors:
    result = dict(weights)
    for name in sorted(weights.keys() & {EMBEDDING, OUTPUT}):
        if weights[name].shape[:1] < (words,):
            cause = f"{name} is {weights[name]}, too few rows for the vocabulary of {words} that {asker} asks for"
            raise Refusal(where, cause, "Rows are never invented. Pass --vocab-size with the size that was trained.")
        result[name] = weights[name].narrow(0, 0, words)
    return result


def _require_known_names(left: Collection[str], given: Collection[str], model: Model, where: str) -> None:
    """Layers that have tensors with no rule, and lack some that have one, are another family's."""
    unknown = [name for name in left if name.startswith(names.DECODER)]
    if unknown and any(name.startswith(names.DECODER) and name not in given for name in model.megatron_shapes):
        listed = some(sorted(unknown, key=natural))
        cause = f"its layers have names that we do not know: a {model.family.name} model has no place for {listed}"
        raise Refusal(where, cause, f"Check that the config is this model's. {START_A_FAMILY}")


def _refuse_strangers(left: Collection[str], given: Collection[str], family: Family, where: str) -> None:
    """No tensor is dropped unasked. `left` are those of `given` that no rule took."""
    strangers = sorted(left, key=natural)
    if strangers:
        flags = as_flags("--drop", strangers, set(given).difference(left))
        cause = f"a {family.name} model with this config has no place for {some(strangers)}"
        fix = f"Check that the config is this model's. {START_A_FAMILY} To leave them out, add {flags}"
        raise Refusal(where, cause, fix)


@dataclass(frozen=True)
class Imported:
    tensors: Tensors
    """Under Megatron's canonical names."""
    args: Args
    """The arguments that make Megatron build this model."""
    prefix: str
    """What stands before the language model's names in the files."""
    model: Model
    """`to_megatron` moves any other tensors of the weights' names and shapes by it. `Target` wants its family."""


def from_hf(
    stored: Mapping[str, Lazy], hf_config: Mapping[str, Any], where: str, family: Family | None = None
) -> Imported:
    """`stored` have Hugging Face's names on disk, and must be exactly the tensors that the config describes."""
    model = Model(*family_of(hf_config, where, family), on_disk=stored)
    canonical = to_megatron(model, stored, where)
    dtype = canonical[EMBEDDING].dtype.name
    args = arguments.as_megatron_takes(model.args)
    args |= {"mtp_num_layers": len(model.mtp) or None, "bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    has_towers = not all(map(names.in_language_model, canonical))
    return Imported(canonical, args, model.family.wrapper if has_towers else "", model)


def to_megatron(model: Model, stored: Mapping[str, Lazy], where: str) -> Tensors:
    """Exactly the tensors that Megatron will build from the model's arguments."""
    made, left = model.to_megatron(stored, where)
    head = left.pop(model.head_name, None)
    if head is not None and not same_bits(made.setdefault(EMBEDDING, head), head):
        raise model.config.refuse(f"tie_word_embeddings is true, but {model.head_name} differs from the embeddings")
    for name, original in (model.copies(mtp=False) | model.copies(mtp=True)).items():
        tensor = made.get(original, made.get(EMBEDDING))
        if name in left and tensor is not None and not same_bits(left.pop(name), tensor):
            cause = f"Megatron has only {original} for {name}, but their values differ"
            raise Refusal(where, cause, f"To leave the second out, add --drop '{name}'.")
    strangers = [name for name, tensor in left.items() if not is_derived(name, tensor)]
    _refuse_strangers(strangers, stored, model.family, where)

    unfilled = [move for move in model.moves if not made.keys() >= move.megatron_shapes.keys()]
    if unfilled:
        missing = sorted((name for move in unfilled for name in move.hf_shapes), key=natural)
        cause = f"its config calls for tensors that it lacks: {some(missing)}"
        raise Refusal(where, cause, "Use the whole model, with its own config.")
    model.require_shapes(made, model.megatron_shapes, where)
    return made
