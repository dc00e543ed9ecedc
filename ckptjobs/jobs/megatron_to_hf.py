"""Convert a Megatron checkpoint to a Hugging Face folder. Megatron's own flags are accepted too, and checked."""

import shlex
from typing import Annotated, Any, Self

from pydantic import PositiveInt, model_validator

from ckptjobs.core.options import Flags, Folder, IterationOption, Origin, Texts
from ckptjobs.core.plan import Plan
from ckptjobs.trainers import megatron, runs
from ckptjobs.trainers.huggingface import fitting as hf_output
from ckptjobs.trainers.huggingface import origins
from ckptjobs.trainers.megatron import flags as megatron_flags
from ckptjobs.trainers.megatron import huggingface as megatron_model


class Options(hf_output.HfOutputOptions):
    input_field = "load"

    load: Folder
    """The checkpoint: a run's folder, where the tracker decides, or one iteration's."""
    hf_checkpoint: Origin
    """The origin: the folder or Hub id of the Hugging Face model whose config and tokenizer the output gets."""
    output_dir: Folder | None = None
    """Where the Hugging Face folder goes. Only --check-same can do without."""
    iteration: Annotated[IterationOption | None, Flags(("--ckpt-step",))] = None
    """Which iteration of a run to convert. The default is the tracker's."""
    vocab_size: PositiveInt | None = None
    """Keep this many rows of the padded vocabulary, and say so in the config. The default is the origin's size."""
    check_same: bool = False
    """Compare with the origin's weights first. If any differ, list them, write nothing and exit with 1."""
    megatron_flags: Texts = ()
    """Megatron's model flags as one text, to be checked like saved args. A command line can give them directly."""

    @classmethod
    def from_other_flags(cls, words: list[str]) -> dict[str, object]:
        return {"megatron_flags": shlex.join(words)}

    def flags(self) -> dict[str, Any]:
        return megatron_flags.parse(self.megatron_flags, self.spellings())

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        self.flags()
        if self.output_dir is None and not self.check_same:
            raise ValueError("--output-dir is required, unless --check-same is all that you want")
        return self


def plan(options: Options) -> Plan:
    save = runs.choose(options.load, options.iteration, tracker=runs.TRACKER)
    source = save.source()
    checkpoint = megatron.read(save)
    origin = origins.open_model(options.hf_checkpoint)
    dropped = []

    def skip(name: str) -> bool:
        if options.drops(name):
            dropped.append(name)
        return options.drops(name)

    converted = megatron_model.convert(
        checkpoint,
        origin.config,
        origin.name,
        on_disk=origin.headers,
        flags=options.flags(),
        vocab_size=options.vocab_size,
        skip=skip,
    )
    fitted = hf_output.fit(
        converted.tensors,
        origin,
        options,
        save.folder,
        vocab_size=options.vocab_size,
        vouched=converted.mtp,
        dropped=dropped,
    )
    if options.check_same:
        hf_output.require_same(fitted, origin)
    return hf_output.plan(fitted, origin, options, source)
