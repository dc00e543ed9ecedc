"""A model on the Hugging Face Hub, whose weights are fetched only when their values are needed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub

from ckptjobs.core import dtypes, storage
from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.core.lazy import Lazy, zeros
from ckptjobs.trainers.huggingface import folder as hf


def _fail_if_passing(name: str, error: Exception) -> None:
    """A busy Hub says nothing of the model, and a later try may work."""
    for link in (error, error.__cause__):
        status = getattr(getattr(link, "response", None), "status_code", 0)
        if status == 429 or status >= 500:
            raise ConnectionError(f"{name}: the Hub is busy or down (HTTP {status})") from None


def _answers(name: str) -> bool:
    try:
        hub.HfApi().repo_info(name)
    except Exception:
        return False
    return True


@contextmanager
def _asking(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class with those of its HTTP library
        _fail_if_passing(name, error)
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        fix = "Check the path or the id. A gated model needs HF_TOKEN; a node without network needs a local folder."
        raise Refusal(name, f"this is no folder, and the Hub did not give it ({reason})", fix) from None


class HubModel(hf.Model):
    def __init__(self, name: str) -> None:
        weights = [f"*.{suffix}" for suffix in hf.WEIGHT_SUFFIXES]
        with _asking(name):
            super().__init__(Path(hub.snapshot_download(name, ignore_patterns=weights)), name)
        if not _answers(name):  # the client then gives what its cache has, be that config.json alone
            cached = some(sorted(storage.names(self.folder)), 20)
            log.warning("%s: the Hub was not reached, so the origin is what the cache holds of it: %s", name, cached)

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
            files = hub.HfApi().get_safetensors_metadata(self.name, revision=self._revision).files_metadata.values()
        except Exception as error:
            _fail_if_passing(self.name, error)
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
