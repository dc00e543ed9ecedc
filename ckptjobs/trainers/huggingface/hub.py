"""A model on the Hugging Face Hub, whose weights are fetched only when their values are needed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub

from ckptjobs.core import dtypes
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.lazy import Lazy, zeros
from ckptjobs.trainers.huggingface import folder as hf


@contextmanager
def _asking(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class with those of its HTTP library
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        fix = "Check the path or the id. A gated model needs HF_TOKEN; a node without network needs a local folder."
        raise Refusal(name, f"this is no folder, and the Hub did not give it ({reason})", fix) from None


class HubModel(hf.Model):
    def __init__(self, name: str) -> None:
        weights = [f"*.{suffix}" for suffix in hf.WEIGHT_SUFFIXES]
        with _asking(name):
            super().__init__(Path(hub.snapshot_download(name, ignore_patterns=weights)), name)

    @property
    def _revision(self) -> str:
        return self.folder.name

    def _cached_weights(self) -> dict[str, Lazy]:
        return {} if hf.unfetched(self.folder) else hf.read_weights(self.folder)

    @cached_property
    def headers(self) -> Mapping[str, Lazy]:
        """From the cache, else by range requests. Without either, transformers decides, as for any bare config."""
        if cached := self._cached_weights():
            return cached
        try:
            files = hub.get_safetensors_metadata(self.name, revision=self._revision).files_metadata.values()
        except Exception as error:
            log.debug("%s: no safetensors headers: %s", self.name, error)
            return {}
        found = {name: info for file in files for name, info in file.tensors.items()}
        return {name: zeros(dtypes.BY_CODE[info.dtype], tuple(info.shape)) for name, info in found.items()}

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        for pattern in ("model*.safetensors", "pytorch_model*.bin"):
            with _asking(self.name):
                hub.snapshot_download(self.name, revision=self._revision, allow_patterns=pattern)
            if found := self._cached_weights():
                return found
        return {}
