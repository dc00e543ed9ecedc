"""Hugging Face model folders: their config, weights and side files."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.engine.plan import File, json_file
from ckptjobs.formats import safetensors_file, torch_file
from ckptjobs.hf import side_files
from ckptjobs.hf.config import require_within_limits
from ckptjobs.hf.file_names import CONFIG, PICKLED_WEIGHTS, QUANTIZER_FILES, WEIGHTS
from ckptjobs.models.quantization.registry import settings_of
from ckptjobs.storage.location import Location, absolute
from ckptjobs.storage.sources import RESTORE, named_by, read_json
from ckptjobs.storage.streams import overlapped
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.tensors.stored import whole_file

_INDEX = ".index.json"

FILES = (
    r"(?P<weights>(pytorch_|adapter_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin))",
    r"((pytorch_)?model\.(safetensors|bin)\.index\.json"
    r"|([\w.-]*(config|tokenizer|vocab|tokens|chat_template)[\w.-]*)\.(json|txt|model|jinja)|merges\.txt|[\w.-]+\.tiktoken"
    r"|(modeling|configuration|tokenization|processing)_\w+\.py|additional_chat_templates/[^/]+\.jinja"
    r"|README\.md|LICENSE[\w.]*|\.gitattributes)",
)
"""What `save_pretrained` and the Hub put in a model's folder: `Plan.replaces` for such an output."""


class ModelFolder:
    """A model's folder. Nothing is read until it is asked for."""

    commit: str | None = None
    """Of a model on the Hub."""

    def __init__(self, folder: Location, name: str | None = None, *, is_saved_by_trainer: bool = False) -> None:
        self.folder = folder
        self.is_saved_by_trainer = is_saved_by_trainer
        """It is a part of the checkpoint that is being converted."""
        self.name = name or str(folder)
        """What the user called it."""
        self.address = name or str(absolute(folder))
        """What finds it from any working folder."""

    @cached_property
    def config(self) -> dict[str, Any]:
        if not storage.exists(self.folder / CONFIG):
            raise Refusal(self.name, f"it has no {CONFIG}", "Name the folder of a Hugging Face model.")
        config = read_json(self.folder / CONFIG)
        require_within_limits(config, self.folder / CONFIG)
        return config

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        """The weights under their names on disk. Empty if the folder has none."""
        return read_weights(self.folder)

    @cached_property
    def headers(self) -> Mapping[str, Lazy]:
        """`tensors`, for their dtypes and shapes alone. Weights that were never fetched, or are damaged, give none."""
        try:
            return {} if unfetched(self.folder) else self.tensors
        except Refusal as refusal:
            log.warning("%s: %s; going by %s alone", refusal.where, refusal.cause, CONFIG)
            return {}

    @cached_property
    def quantized(self) -> bool:
        """vLLM also takes an older key for saying so, and an older ModelOpt's file."""
        stated = settings_of(self.config) or self.config.get("compression_config")
        return bool(stated) or storage.is_file(self.folder / QUANTIZER_FILES[0])

    def require_tensors(self, why: str) -> dict[str, Lazy]:
        if not self.tensors:
            raise Refusal(self.name, f"it holds no weights, and {why}", "Name a folder with the model's weights.")
        return self.tensors

    def config_file(self) -> File:
        return File(CONFIG, [whole_file(self.folder / CONFIG)])

    def side_files(self) -> dict[str, Location]:
        return side_files.listed(self.folder)


def has_weights(names: Collection[str]) -> bool:
    """Whether a folder with these names has weights that transformers would look for."""
    return any(single in names or single + _INDEX in names for single in (WEIGHTS, PICKLED_WEIGHTS))


def weight_files(folder: Location) -> list[Location]:
    """The files that transformers would load, in its order of preference."""
    for single in (WEIGHTS, PICKLED_WEIGHTS):
        index = folder / (single + _INDEX)
        if storage.exists(folder / single):
            return [folder / single]
        if storage.exists(index):
            homes = read_json(index).get("weight_map")
            if not isinstance(homes, dict):
                raise Refusal(index, "this index has no weight_map", RESTORE)
            return sorted({named_by(index, name) for name in homes.values()})
    return []


def unfetched(folder: Location) -> bool:
    """A clone without Git LFS has pointers for weights, and a download of `*.json` an index without its shards."""

    def is_absent(path: Location) -> bool:
        status = storage.status(path)
        return status is None or (status.st_size < 200 and storage.read_bytes(path).startswith(b"version https:"))

    return any(overlapped(is_absent, weight_files(folder)))


def _contents(path: Location) -> Any:
    return safetensors_file.read(path).tensors if path.suffix == ".safetensors" else torch_file.read(path).tree


def read_weights(folder: Location) -> dict[str, Lazy]:
    paths = weight_files(folder)
    present = overlapped(storage.exists, paths)
    if missing := [path.name for path, exists in zip(paths, present, strict=True) if not exists]:
        raise Refusal(folder, f"its index names files that are missing: {some(missing)}", "Download the model again.")
    tensors: dict[str, Lazy] = {}
    for path, found in zip(paths, overlapped(_contents, paths), strict=True):
        if not isinstance(found, dict) or not all(type(k) is str and isinstance(t, Lazy) for k, t in found.items()):
            raise Refusal(path, "it is not a flat dict of tensors", "Save the model with save_pretrained.")
        if twice := found.keys() & tensors.keys():
            raise Refusal(path, f"an earlier shard holds {some(sorted(twice))} too", "Download the model again.")
        tensors |= found
    return tensors


def weight_shards(tensors: Mapping[str, Lazy], most: int) -> list[File]:
    """Safetensors files of at most `most` bytes of tensors, with an index if there are several."""
    shards: list[dict[str, Lazy]] = [{}]
    size = 0
    for name in sorted(tensors, key=natural):
        tensor = tensors[name]
        length = tensor.nbytes
        if shards[-1] and size + length > most:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += length
    if len(shards) == 1:
        return [safetensors_file.file(WEIGHTS, shards[0])]
    named = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": part for number, part in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: file for file, part in named.items() for key in part},
    }
    return [*(safetensors_file.file(file, part) for file, part in named.items()), json_file(WEIGHTS + _INDEX, index)]
