"""Write the weighted mean of several checkpoints, or of a run's last saves, in one pass."""

from typing import Annotated

from pydantic import Field, PositiveInt, model_validator
from typing_extensions import Self

from ckptjobs.core.errors import Refusal
from ckptjobs.core.options import Folder
from ckptjobs.engine.plan import Plan
from ckptjobs.jobs import convert as converting
from ckptjobs.pipeline import convert, sources, window
from ckptjobs.pipeline.options import Averaging, Conversion
from ckptjobs.targets.registry import TARGETS


class Options(Averaging, converting.Options):
    example = "runs/dense --last 5 --origin-hf-dir Qwen/Qwen3-8B --output-dir hf/mean"
    short_form = ("input_dir", "more_inputs")

    input_dir: Folder
    """The first checkpoint, or with --last the run's folder."""
    more_inputs: tuple[Folder, ...] = ()
    """A further checkpoint, in any format. Repeatable. The command line takes them without this flag, too."""
    last: Annotated[int, Field(ge=1, le=window.MOST_INPUTS)] | None = None
    """Average this many saves of the run. They end at --iteration, or else at the newest."""
    every: PositiveInt | None = None
    """Take saves that are at least this many iterations apart. The default takes neighbours."""

    @model_validator(mode="after")
    def _names_several_saves(self) -> Self:
        if self.last and self.more_inputs:
            raise Refusal("--last", "this is for one run, and several inputs were named", "Leave out one or the other.")
        if not self.last and not self.more_inputs:
            raise Refusal(self.input_dir, "this is only one input", "Name more, or pass --last N for a run's saves.")
        for name in () if self.last else self.given(("every", "iteration", "tag")):
            raise Refusal(f"--{name}", "this option needs --last", "Name each save's own folder instead.")
        if len(self.more_inputs) >= window.MOST_INPUTS:
            raise Refusal("average", f"it takes at most {window.MOST_INPUTS} inputs", "Average them in groups.")
        if self.lora == "adapter":
            raise Refusal("--lora", "the mean of two adapters' factors is not their mean", "Pass --lora merge.")
        window.weights(self.weights, self.last or 1 + len(self.more_inputs))
        return self


def plan(options: Options) -> Plan:
    conversion = Conversion.of_job(options)
    if options.last:
        inputs = sources.open_window(conversion, options.last, options.every)
    else:
        folders = (options.input_dir, *options.more_inputs)
        inputs = [sources.open_input(Conversion.of_job(options, input_dir=folder)) for folder in folders]
    return convert.plan(inputs, conversion, TARGETS[options.to])
