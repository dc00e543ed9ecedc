"""A Hugging Face config for a run that has no origin, from its arguments and its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.models import config_from_args, outline
from ckptjobs.models.config import Config
from ckptjobs.models.families import START_A_FAMILY, require_known_keys
from ckptjobs.models.family import Family
from ckptjobs.models.formula_names import facts
from ckptjobs.models.functions import equal
from ckptjobs.models.model import Args, Model
from ckptjobs.tensors.boxes import Shape
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import section
from ckptjobs.trainers.megatron import checks, names, run_config
from ckptjobs.trainers.megatron.arguments import MEANINGS, as_meant
from ckptjobs.trainers.megatron.checkpoint import MegatronFiles, Skip, count_in

SAVED_KEYS = "hf_config_keys"
"""The argument in which an import saves its family's `saved_keys`."""

_MEGATRONS_DEFAULTS = {
    "add_bias_linear": True,
    "add_qkv_bias": False,
    "bias_gelu_fusion": True,
    "moe_layer_freq": 1,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk": 2,
    "moe_router_topk_scaling_factor": 1,
    "norm_epsilon": 1e-5,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "qk_layernorm": False,
    "rope_scaling_factor": 8.0,
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "swiglu": False,
    "untie_embeddings_and_output_weights": False,
    **{name: meaning.neutral for name, meaning in MEANINGS.items() if meaning.neutral is False},
}
_OF_THE_LAYOUT = ("spec", "group_query_attention", "hetereogenous_dist_checkpoint", "experimental_attention_variant")
"""These say how a model is built or stored, which its tensors show."""


@dataclass
class _Trial:
    """One family's attempt to describe the run."""

    family: Family
    config: dict[str, Any] = field(default_factory=dict)
    settings: list[str] = field(default_factory=list)
    """What the config cannot express."""
    tensors: list[str] = field(default_factory=list)
    """What does not fit among the tensors."""
    unknown: list[str] = field(default_factory=list)
    """Keys of the config that no argument gives."""

    model: Model | None = None

    def result(self) -> tuple[Model, dict[str, Any]]:
        assert self.model is not None
        return self.model, self.config

    def misfit(self) -> tuple[int, int]:
        return len(self.tensors), len(self.settings)


def derive_config(
    checkpoint: MegatronFiles,
    *,
    family: Family | None = None,
    flags: Mapping[str, Any] | None = None,
    vocab_size: int | None = None,
    tokens: int | None = None,
    skip: Skip = lambda name: False,
) -> tuple[Model, dict[str, Any]]:
    """`flags` override the saved arguments, and `tokens` is the tokenizer's size. Without `family`, one is found."""
    where = str(checkpoint.folder)
    given = {**checkpoint.args, **(flags or {})}
    args = _complete(given, where)
    args["vocab_size"] = vocab_size or _vocabulary(checkpoint, given, tokens)
    weights = checkpoint.weights_as_saved(skip, family, given)
    if names.EMBEDDING not in weights:
        raise Refusal(where, f"it lacks {names.EMBEDDING}", "Only whole language models convert without an origin.")
    if family:
        require_known_keys(family, None)
        return _accepted(_tried(family, args, given, weights, where), where).result()

    candidates = [found.family for found in outline.nearest(weights) if found.family.architecture]
    trials = [_tried(candidate, args, given, weights, where) for candidate in candidates]
    fitting = sorted((trial for trial in trials if trial.misfit() == (0, 0)), key=lambda trial: trial.family.rank)
    if not fitting:
        _accepted(trials[0] if trials[0].unknown else min(trials, key=_Trial.misfit), where)
    chosen = _plainest(fitting, str(args.get(run_config.BUILT_BY, "")), where)
    return chosen.result()


def _complete(given: Mapping[str, Any], where: str) -> Args:
    """With Megatron's defaults for the arguments that are absent."""
    stated = as_meant(given)
    missing = [name for name in checks.SIZES if type(stated.get(name)) is not int or stated[name] < 1]
    if missing:
        cause = f"it has no origin, and no saved args or {run_config.FILE} give its {some(missing)}"
        raise Refusal(where, cause, "Name the origin with --origin-hf-dir, or add the model's Megatron flags.")
    present = {name: value for name, value in given.items() if value is not None}
    args = as_meant({**_MEGATRONS_DEFAULTS, "group_query_attention": False, "kv_channels": None, **present})
    if args.get("moe_router_num_groups") == 1:
        del args["moe_router_num_groups"]  # as a family's settings have it
    if args["softmax_scale"] is False:
        args["softmax_scale"] = checks.usual_softmax_scale(args)
    args.setdefault("ffn_hidden_size", 4 * args["hidden_size"])
    args.setdefault("moe_ffn_hidden_size", args["ffn_hidden_size"])
    if type(args.get("mamba_head_dim")) is int and args["mamba_head_dim"] > 0:
        args.setdefault("mamba_num_heads", 2 * args["hidden_size"] // args["mamba_head_dim"])
    return args


def _vocabulary(checkpoint: MegatronFiles, given: Mapping[str, Any], tokens: int | None) -> int:
    """Megatron's own count may leave out added tokens, so the larger one holds."""
    words = max(count_in(given, "vocab_size", checkpoint.folder) or 0, tokens or 0)
    if not words:
        cause = "its args do not say how many rows of the vocabulary are padding"
        raise Refusal(checkpoint.folder, cause, "Pass --tokenizer, or --vocab-size with the size that was trained.")
    return words


def _tried(family: Family, args: Args, given: Mapping[str, Any], weights: Mapping[str, Lazy], where: str) -> _Trial:
    if not family.architecture:
        cause = f"the config of a {family.name} model cannot be worked out from Megatron's arguments"
        raise Refusal(where, cause, "Name the origin with --origin-hf-dir.")
    patterns, mtp_layers = names.patterns(weights), names.mtp_count(weights)
    saved = {key: value for key, value in section(dict(given), SAVED_KEYS).items() if run_config.is_plain(value)}
    config = config_from_args.config_from(family, args, facts(patterns, argument_names=given), saved)
    if mtp_layers:
        config["num_nextn_predict_layers"] = mtp_layers
    dtype = weights[names.EMBEDDING].dtype.name
    config = {"architectures": [family.architecture], "model_type": family.model_type, "dtype": dtype, **config}
    trial = _Trial(family, config)
    try:
        derived = Config(config, where)
        model = Model(family, derived, megatron_names=patterns, argument_names=given, mtp_layers=mtp_layers)
        trial.model = model
        trial.settings = _inexpressible(model, args)
        trial.tensors = _misfits(model.megatron_shapes, weights)
    except Refusal as refusal:
        trial.settings.append(refusal.cause)
        trial.tensors = [refusal.cause] * len(weights)
        trial.unknown = [] if saved else [key for key in family.saved_keys if key not in config]
    return trial


def _inexpressible(model: Model, args: Args) -> list[str]:
    wanted = checks.comparable(as_meant(model.args))
    args = {"moe_router_num_groups": 1, **args}
    faults = [
        f"{name} ({checks.shown(args[name])}, where it would have {checks.shown(value)})"
        for name, value in wanted.items()
        if name in args and name not in _OF_THE_LAYOUT and not equal(args[name], value)
    ]
    faults += [f"a model without its {what}" for what in model.beyond_flags()]
    if model.family.unlisted and model.family.unlisted(model.scope):
        faults.append("a bias on only some of its linear layers (add_qkv_bias)")
    return faults


def _misfits(shapes: Mapping[str, Shape], weights: Mapping[str, Lazy]) -> list[str]:
    """The vocabulary may be padded, and a tied output layer may have a copy."""
    faults = []
    for name in sorted(shapes.keys() | weights.keys(), key=natural):
        if name not in weights:
            faults.append(f"it lacks {name}")
        elif name not in shapes and name != names.OUTPUT:
            faults.append(f"{name} has no place")
        elif name not in (names.EMBEDDING, names.OUTPUT) and weights[name].shape != shapes[name]:
            faults.append(f"{name} is {list(weights[name].shape)}, not {list(shapes[name])}")
    return faults


def _accepted(trial: _Trial, where: str) -> _Trial:
    kind = trial.family.model_type
    if trial.unknown:
        cause = f"a {kind} config has {some(trial.unknown)}, which its args do not give"
        raise Refusal(where, cause, "Name the origin with --origin-hf-dir.")
    if trial.settings and (not trial.tensors or trial.tensors[0] in trial.settings):
        cause = f"a {kind} config cannot express {'; nor '.join(trial.settings)}"
        raise Refusal(where, cause, f"Name another --model-type, or an origin. {START_A_FAMILY}")
    if trial.tensors:
        cause = f"its tensors are not those of a {kind} model with its arguments: {some(trial.tensors)}"
        if trial.settings:
            cause += f"; and such a config cannot express {some(trial.settings)}"
        fix = f"Name another --model-type, or an origin, or leave tensors out with --drop. {START_A_FAMILY}"
        raise Refusal(where, cause, fix)
    return trial


def _plainest(fitting: Sequence[_Trial], built_by: str, where: str) -> _Trial:
    """A family that computes what no argument shows is taken only if the run names its class."""
    named = [trial for trial in fitting if trial.family.built_by and trial.family.built_by in built_by]
    sure = named or [trial for trial in fitting if not trial.family.built_by]
    if not sure:
        kind = fitting[0].family.model_type
        cause = f"it fits {kind}, but such a model also computes what no argument shows"
        raise Refusal(where, cause, f"If it was trained as one, pass --model-type {kind}.")
    kind, others = sure[0].family.model_type, [trial.family.model_type for trial in sure[1:]]
    if others:
        log.info("with no origin, this is %s: the plainest of those that compute the same, as %s", kind, some(others))
    else:
        log.info("with no origin, this is %s, by its tensors and arguments", kind)
    return sure[0]
