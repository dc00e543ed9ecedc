"""The schemes that `--quantize` can name, and the formats that are read."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.models.quantization import fp8, gpt_oss
from ckptjobs.models.quantization.compressed_tensors import base, reading
from ckptjobs.models.quantization.compressed_tensors.float8 import Float8
from ckptjobs.models.quantization.compressed_tensors.integers import Int4, Int8
from ckptjobs.models.quantization.compressed_tensors.mxfp4 import Mxfp4
from ckptjobs.models.quantization.compressed_tensors.nvfp4 import Nvfp4
from ckptjobs.models.quantization.scheme import WHOLE_ROW, Contents, Scheme, Settings
from ckptjobs.tensors.lazy import Lazy

SCHEMES: dict[str, Scheme] = {
    "fp8": fp8.BlockFp8(),
    "fp8-dynamic": Float8((1, WHOLE_ROW)),
    "fp8-block": Float8((128, 128)),
    "w8a16": Int8((1, 128)),
    "w4a16": Int4((1, 128)),
    "nvfp4a16": Nvfp4(),
    "mxfp4a16": Mxfp4(),
}
LIKE_ORIGIN = "origin"

READERS: dict[str, Callable[[Mapping[str, Lazy], Settings], Contents]] = {
    "fp8": fp8.contents,
    "mxfp4": gpt_oss.contents,
    base.METHOD: reading.contents,
}
"""By a config's `quant_method`."""

UNQUANTISED = "Use the model's unquantised weights."
_CALIBRATED = ("gptq", "awq", "smoothquant", "autoround", "fp8-static", "nvfp4")


def scheme_name(given: str) -> str:
    """As the table has it. llmcompressor's spelling, such as FP8_DYNAMIC, is taken too."""
    name = given.lower().replace("_", "-")
    if name in SCHEMES or name == LIKE_ORIGIN:
        return name
    choices = f"The schemes are {', '.join(SCHEMES)} and {LIKE_ORIGIN}."
    if name in _CALIBRATED or any(word in _CALIBRATED[:2] for word in name.split("-")):
        fix = f"Convert without --quantize, and run llmcompressor on the output. Or use one that needs none. {choices}"
        raise Refusal("--quantize", f"{given} needs calibration data", fix)
    if name.startswith(("gguf", "q4-", "q5-", "q8-")):
        fix = "Convert without --quantize, and run llama.cpp's convert_hf_to_gguf.py on the output."
        raise Refusal("--quantize", f"{given} is for GGUF files, which we do not write", fix)
    raise Refusal("--quantize", f"there is no scheme {given!r}", choices)


def settings_of(config: Mapping[str, Any]) -> Any:
    """The `quantization_config`, from where transformers looks for it."""
    text = config.get("text_config")
    return config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)


def _method(settings: object) -> str:
    return str(settings.get("quant_method") if isinstance(settings, dict) else settings)


def contents(tensors: Mapping[str, Lazy], config: Mapping[str, Any]) -> Contents:
    """Empty for a model that is unquantised, or in a format that we do not read."""
    settings = settings_of(config)
    if not isinstance(settings, dict) or _method(settings) not in READERS:
        return Contents()
    return READERS[_method(settings)](tensors, settings)


def readable_contents(tensors: Mapping[str, Lazy], config: Mapping[str, Any], where: str) -> Contents:
    """Refused unless every quantised weight can be undone."""
    settings = settings_of(config)
    if settings and not (isinstance(settings, dict) and _method(settings) in READERS):
        cause = f"it is quantised by {_method(settings):.50}, and only these can be undone: {', '.join(READERS)}"
        raise Refusal(where, cause, UNQUANTISED)
    found = contents(tensors, config)
    if found.unreadable:
        names = sorted(found.unreadable, key=natural)
        why = found.unreadable[names[0]]
        alike = [name for name in names if found.unreadable[name] == why]
        raise Refusal(where, f"these weights {why}: {some(alike)}", UNQUANTISED)
    return found
