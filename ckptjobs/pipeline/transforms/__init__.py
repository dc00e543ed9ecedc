"""The steps that change a model on its way to a target, in their order. Each only builds lazy tensors."""

from collections.abc import Callable

from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.pipeline.transforms import lora, match_origin, precision_changes, selecting, settings

Transform = Callable[[TrainedModel, Conversion], TrainedModel]

FOR_EACH_INPUT: tuple[Transform, ...] = (
    selecting.drop,
    selecting.trim_vocabulary,
    lora.apply,
    selecting.rename_for_disk,
    precision_changes.dequantize,
    match_origin.match_and_fill,
    settings.compare_with_run,
)
"""`average.combine` then makes one model of several."""

FOR_THE_OUTPUT: tuple[Transform, ...] = (
    precision_changes.cast,
    precision_changes.quantize,
    settings.correct_config,
    settings.require_checked,
    selecting.account,
)
