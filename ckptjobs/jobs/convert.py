"""Convert any checkpoint that we know to Hugging Face's, Megatron's or DCP's layout, in one pass."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import model_validator
from typing_extensions import Self

from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.options import Flags, Folder, IterationOption, ModelName, flag
from ckptjobs.core.patterns import Patterns
from ckptjobs.core.plan import Plan
from ckptjobs.jobs.options import Exporting, FromDeepSpeed, FromMegatron, FromStateDict, ToMegatron
from ckptjobs.trainers import registry, runs
from ckptjobs.trainers.fsdp import writer as dcp_writer
from ckptjobs.trainers.huggingface import writer as hf_writer
from ckptjobs.trainers.huggingface.export import export, origin_for
from ckptjobs.trainers.huggingface.extra_weights import Choice
from ckptjobs.trainers.megatron import flags
from ckptjobs.trainers.megatron import output as megatron_output
from ckptjobs.trainers.megatron.checkpoint import Format
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint
from ckptjobs.trainers.trainer import Checkpoint, Selection, Trainer

_TARGETS = {"hf": "a Hugging Face folder", "megatron": "a Megatron checkpoint", "dcp": "a DCP checkpoint"}
_ONLY_TO = {
    "hf": ("max_shard_size", "quantize_like_origin", "carry", "allow_missing_weights"),
    "megatron": ("target_tp", "target_pp", "target_ep", "format"),
    "dcp": ("target_prefix",),
}
_NEEDS_AN_ORIGIN = (
    *("dtype", "fill_from_origin", "drop", "vocab_size", "megatron_flags", "allow_origin_mismatch"),
    *("model_type", "tokenizer", "glu_rows"),
)


class Options(FromDeepSpeed, FromMegatron, FromStateDict, ToMegatron, Exporting):
    example = "runs/dense hf/dense --origin-hf-dir Qwen/Qwen3-8B --dtype bfloat16"
    short_form = ("input_dir", "output_dir")

    input_dir: Annotated[Folder, Flags(("--load",))]
    """The checkpoint: a run's folder, or one save."""
    output_dir: Folder
    """Where the result goes."""
    origin_hf_dir: Annotated[ModelName | None, Flags(("--hf-checkpoint",))] = None
    """The Hugging Face model that training began from: a folder or a Hub id. It gives the names, config and tokenizer.
    The default is the config that the trainer saved beside the weights."""
    to: Literal["hf", "megatron", "dcp"] = "hf"
    """What to write: hf, megatron or dcp."""
    iteration: Annotated[IterationOption | None, Flags(("--ckpt-step",))] = None
    """Which iteration of a run to take, or the Trainer's `best` or `final` model. The default is the one that the
    run's tracker names, else the newest finished one."""
    format: Format | None = None
    """torch_dist, which Megatron loads at any degrees, or legacy, which it calls torch. The default is torch_dist,
    unless the source is legacy."""
    target_prefix: str = ""
    """What to put before each name of a DCP output: `model.` for `dcp.load({"model": state_dict}, ...)`."""

    @classmethod
    def takes_target_tp(cls, given: Mapping[str, object]) -> bool:
        return str(given.get("to")).lower() == "megatron"

    def selection(self) -> Selection:
        own_flags = self.spellings().keys() - {"format", "to"}  # Megatron has many flags that are nearly these
        parsed = self.parsed_megatron_flags(own_flags)
        dequantize = self.to != "hf"
        return Selection(self.prefix, Patterns(self.drop), parsed, dequantize=dequantize, tokenizer=self.tokenizer)

    def beside(self) -> Choice:
        return super().beside() if self.to == "hf" else Choice(Patterns(self.leave_behind))

    @model_validator(mode="after")
    def _suits_the_target(self) -> Self:
        self.selection()
        for target, names in _ONLY_TO.items():
            if target != self.to and (wrong := self.given(names)):
                cause = f"this option is for --to {target}, and the output is {_TARGETS[self.to]}"
                raise Refusal(flag(wrong[0]), cause, f"Leave it out, or pass --to {target}.")
        if self.lora == "adapter" and self.to != "hf":
            raise Refusal("--lora", "an adapter can be written only for Hugging Face", "Pass --lora merge.")
        return self


def _refuse_options(options: Options, names: Iterable[str], why: str, fix: str) -> None:
    for name in options.given(names):
        if name == "megatron_flags":
            flags.require_checked(options.megatron_flags, options.spellings())
        spelt = options.megatron_flags[0].split()[0] if name == "megatron_flags" else flag(name)
        raise Refusal(spelt, f"this option does not apply here, as {why}", fix)


def _require_suitable(options: Options, trainer: Trainer, checkpoint: Checkpoint) -> None:
    if trainer.job != "convert":
        cause = f"this checkpoint is {trainer.name}'s, which has no Hugging Face names to convert it through"
        raise Refusal(checkpoint.save.folder, cause, f"Use `ckptjobs {trainer.job}`.")
    for_others = {name for other in registry.TRAINERS for name in other.options} - trainer.options
    fix = "Leave it out. --target-prefix is for the output's names." if options.prefix else "Leave it out."
    if options.to != "megatron" and not isinstance(checkpoint, MegatronCheckpoint):  # else it is Megatron's own flag
        for_others.add("transformer_impl")
    _refuse_options(options, sorted(for_others), f"the input is {trainer.name}'s", fix)
    if options.to != "megatron" and not isinstance(checkpoint, MegatronCheckpoint):
        _refuse_options(options, ["family"], "neither side is Megatron's", "Leave it out.")


def plan(options: Options) -> Plan:
    trainer, checkpoint = runs.open_for_job(options.tagged(options.input_dir), options.iteration)
    _require_suitable(options, trainer, checkpoint)
    save = checkpoint.save
    iteration = "" if save.iteration is None else f", iteration {save.iteration}"
    found = f"{trainer.name} checkpoint ({checkpoint.format}{iteration})"
    log.info("%s: %s -> %s in %s", options.input_dir, found, _TARGETS[options.to], options.output_dir)

    layout = options.megatron_layout(options.output_dir, options.format)
    if isinstance(checkpoint, MegatronCheckpoint) and options.to == "megatron" and not options.origin_hf_dir:
        _refuse_options(options, _NEEDS_AN_ORIGIN, "the weights are only resharded", "Pass --origin-hf-dir too.")
        return megatron_output.reshard(checkpoint, layout)
    selection = options.with_megatron_choices(options.selection())
    lora = options.lora_choice()
    origin = origin_for(
        checkpoint, options.origin_hf_dir, options.trust_remote_code, options.vocab_size, selection, lora
    )
    model = export(checkpoint, origin, selection, options.changes(lora))
    if options.to == "megatron":
        return megatron_output.plan(model, layout)
    if options.to == "dcp":
        return dcp_writer.plan(model, options.target_prefix)
    return hf_writer.plan(model, options.max_shard_size, options.allow_missing_weights)
