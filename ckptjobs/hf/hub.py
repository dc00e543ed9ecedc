"""A model on the Hugging Face Hub, whose weights are fetched only when their values are needed."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from ckptjobs import storage
from ckptjobs.core.errors import NO_ROOM, Refusal, log, some
from ckptjobs.hf import file_names
from ckptjobs.hf import folder as hf
from ckptjobs.hf.file_names import GENERATION_CONFIG, PROCESSOR, VOCABULARY
from ckptjobs.storage.location import Location, relative
from ckptjobs.tensors import dtypes
from ckptjobs.tensors.lazy import Lazy, zeros

_INDEXES = {single: f"{single}.index.json" for single in (file_names.WEIGHTS, file_names.PICKLED_WEIGHTS)}
_TOKENIZER = "tokenizer_config.json"
_UNOPENED = re.compile(r".*\.py|tekken\.json|tokenizer\.model\.v\w+|\w*quant\w*_config\.json")
"""Of the files that a model may need, those that transformers does not always fetch into its cache."""


def _is_beside_the_model(name: str) -> bool:
    """Whether a weight file is something else than the model itself in some format, such as a head or a codec."""
    top, _, below = name.partition("/")
    if not file_names.TORCH_WEIGHTS.fullmatch(name) or file_names.TRAINER_STATE.fullmatch(top):
        return False
    if below:
        return not (file_names.SAME_MODEL_FOLDER.fullmatch(top) or file_names.SAVE.fullmatch(top))
    return not file_names.SAME_MODEL.fullmatch(name)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _failure(name: str, error: Exception) -> Refusal | OSError:
    """Only a wrong id, or an answer of 4xx, says something of the model. After any other error a later try may work."""
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status in (408, 429) or status >= 500:
            return ConnectionError(f"{name}: the Hub is busy or down (HTTP {status})")
        if status >= 400 or isinstance(cause, errors.HFValidationError):
            fix = "Check the path, or the id and its revision. A gated or private model needs HF_TOKEN."
            return Refusal(name, f"this is no folder, and the Hub did not give it ({reason})", fix)
        if isinstance(cause, errors.SafetensorsParsingError):
            return Refusal(name, f"its weights are damaged ({reason})", "Name another revision, as in org/name@v1.")
        if isinstance(cause, OSError) and (cause.errno in NO_ROOM or (cause.errno and cause.filename)):
            return cause
    return ConnectionError(f"{name}: this is no folder, and the Hub was not reached ({reason})")


@contextmanager
def _asking(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class with those of its HTTP library
        raise _failure(name, error) from None


def _shards(folder: Location) -> set[str]:
    """An index may name any files."""
    return {relative(path, folder) for path in hf.weight_files(folder)}


class HubModel(hf.ModelFolder):
    def __init__(self, name: str) -> None:
        """`name` is `org/name`, or `org/name@revision` with a branch, a tag or a commit."""
        self._repo, _, revision = name.partition("@")
        self.name, self._revision = name, revision or None
        self._files: list[str] | None = None
        """The repository's. None where the Hub was not reached."""
        self._outage: ConnectionError | None = None
        super().__init__(self._cached_folder() if constants.HF_HUB_OFFLINE else self._folder(), name)
        self.commit = self.folder.name

    def _folder(self) -> Location:
        try:
            with _asking(self.name):
                about = hub.HfApi().model_info(self._repo, revision=self._revision)
        except ConnectionError as outage:
            self._outage = outage
            return self._cached_folder()
        self._files = [file.rfilename for file in about.siblings or ()]
        wanted = [
            name for name in self._files if name in _INDEXES.values() or not file_names.WEIGHT_FILE.fullmatch(name)
        ]
        if file_names.CONFIG not in wanted and file_names.ADAPTER_CONFIG not in wanted:
            raise Refusal(self.name, f"it has no {file_names.CONFIG}", "Name a Hugging Face model.")
        folder = self._download(wanted, self._revision)
        known = {*wanted, *_shards(folder)}
        beside = [name for name in self._files if name not in known and _is_beside_the_model(name)]
        return self._download(beside, folder.name) if beside else folder

    def download(self) -> Location:
        """The folder with the model's or the adapter's weights, to be read like any other."""
        adapters = [name for name in self._files or () if re.fullmatch(r"adapter_model\.(safetensors|bin)", name)]
        if adapters:
            self._download([max(adapters)], self.commit)
        if not self.tensors and not adapters:
            raise Refusal(self.name, "it holds no weights that transformers loads", "Name another model or revision.")
        return self.folder

    def _download(self, names: list[str], revision: str | None) -> Location:
        with _asking(self.name):
            patterns = list(map(glob.escape, names))
            folder = Path(hub.snapshot_download(self._repo, revision=revision, allow_patterns=patterns))
        # Where the Hub stops answering, the client gives whatever its cache holds.
        if lacking := [name for name in names if not storage.exists(folder / name)]:
            raise ConnectionError(f"{self.name}: the Hub did not send {some(lacking)}")
        return folder

    def _not_cached(self, what: str) -> Refusal | ConnectionError:
        if self._outage:
            return ConnectionError(f"{self._outage}, and the cache lacks {what}")
        command = f"hf download {self._repo}" + (f" --revision {self._revision}" if self._revision else "")
        fix = f"Run `{command}` with network access; a node without network needs that cache, or a local folder."
        return Refusal(self.name, f"this is no folder, HF_HUB_OFFLINE is set, and the Hub's cache lacks {what}", fix)

    def _in_cache(self, name: str) -> object:
        """A path, None if the client has never asked for it, or a mark that the repository has no such file."""
        with _asking(self.name):
            return hub.try_to_load_from_cache(self._repo, name, revision=self._revision)

    def _cached_folder(self) -> Location:
        config = self._in_cache(file_names.CONFIG)
        if not isinstance(config, str):
            raise self._not_cached(file_names.CONFIG)
        folder = Path(config).parent
        if lacking := self._lacking_in(folder):
            raise self._not_cached(some(lacking))
        log.info("%s: the Hub was not reached, so the origin is commit %s from the cache", self.name, folder.name)
        return folder

    def _lacking_in(self, folder: Location) -> list[str]:
        """By the repository's list of files, which newer clients cache. Without it, by what a model usually has."""
        if listed := self._cached_listing(folder.name):
            needed = [name for name in listed if file_names.NEEDED.fullmatch(name) and not _UNOPENED.fullmatch(name)]
            return [name for name in needed if not storage.exists(folder / name)]
        names = storage.names(folder)
        if ".gitattributes" in names:  # only a download of the whole repository fetches that
            return []
        is_without_tokenizer = _TOKENIZER not in names and self._in_cache(_TOKENIZER) is not None
        reads_inputs = any(VOCABULARY.fullmatch(name) or PROCESSOR.fullmatch(name) for name in names)
        lacking = [] if is_without_tokenizer or reads_inputs else ["a tokenizer"]
        # `from_pretrained` fetches the generation config with the weights.
        return lacking if self._in_cache(GENERATION_CONFIG) or hf.has_weights(names) else [*lacking, GENERATION_CONFIG]

    def _cached_listing(self, commit: str) -> list[str]:
        if not hasattr(hub, "get_cached_repo_tree"):
            return []
        try:
            return [file.path for file in hub.get_cached_repo_tree(self._repo, revision=commit)]
        except errors.CachedRepoTreeNotFoundError:
            return []

    def _cached_weights(self) -> dict[str, Lazy]:
        return {} if hf.unfetched(self.folder) else hf.read_weights(self.folder)

    @cached_property
    def headers(self) -> Mapping[str, Lazy]:
        """From the cache, else by range requests. Without any, transformers decides, as for any bare config."""
        if cached := self._cached_weights():
            return cached
        if self._outage:
            raise self._not_cached("its weights")
        if self._files is None:
            return {}
        with _asking(self.name):
            try:
                files = hub.HfApi().get_safetensors_metadata(self._repo, revision=self.commit).files_metadata.values()
            except errors.NotASafetensorsRepoError:
                return {}
        found = {name: info for file in files for name, info in file.tensors.items()}
        if unknown := sorted({info.dtype for info in found.values()} - dtypes.BY_CODE.keys()):
            cause = f"it has tensors of dtypes that we cannot read: {some(unknown)}"
            raise Refusal(self.name, cause, "Name the unquantised model as the origin.")
        return {name: zeros(dtypes.BY_CODE[info.dtype], tuple(info.shape)) for name, info in found.items()}

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        if self._files is None:
            if cached := self._cached_weights():
                return cached
            raise self._not_cached("its weights")
        for single, index in _INDEXES.items():
            if single in self._files:
                return hf.read_weights(self._download([single], self.commit))
            if index in self._files:
                shards = sorted(_shards(self.folder).intersection(self._files))
                return hf.read_weights(self._download([index, *shards], self.commit))
        return {}
