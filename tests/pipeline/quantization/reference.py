"""llmcompressor's `model_free_ptq`: `python -m tests.pipeline.quantization.reference IN OUT SCHEME IGNORE...`."""

import sys
from functools import cache
from unittest import mock

# llmcompressor imports these at once, for calibration. Nothing that runs here uses them.
_UNUSED = ("datasets", "datasets.formatting.formatting", "requests")
_UNUSED += ("auto_round", "auto_round.schemes", "auto_round.utils", "auto_round.wrapper")


@cache
def _model_free_ptq():
    import compressed_tensors  # noqa: F401  (first, so that transformers has seen which packages exist)
    import transformers.data  # noqa: F401

    absent = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(Dataset=dict, DatasetDict=list, IterableDataset=set) for name in absent})
    try:
        from llmcompressor import model_free_ptq
    finally:
        for name in absent:
            del sys.modules[name]
    return model_free_ptq


def by_llmcompressor(folder, out, scheme, ignore, workers=1):
    """`scheme` is our name for it, or a `QuantizationScheme`."""
    preset = scheme.upper().replace("-", "_") if isinstance(scheme, str) else scheme
    _model_free_ptq()(str(folder), str(out), scheme=preset, ignore=ignore, max_workers=workers, device="cpu")
    return out


if __name__ == "__main__":
    by_llmcompressor(*sys.argv[1:4], sys.argv[4:], workers=2)
