"""Weights that lie beside a model, such as a value head. Each is carried, left behind on request, or refused."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine import receipt
from ckptjobs.formats import torch_file
from ckptjobs.hf import file_names, folder, side_files
from ckptjobs.hf.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    HEADS,
    MODULE_LIST,
    SAME_MODEL,
    TORCH_WEIGHTS,
    TRAINER_STATE,
    WEIGHT_FILE,
)
from ckptjobs.hf.weights import prefixes
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile, parse_json, read_json, watching
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers.agreement import dotted
from ckptjobs.trainers.trainer import Checkpoint

_DEEPEST = 3
_LLAVAS = ("non_lora_trainables.bin", "mm_projector.bin")
_IN_TWO_STEPS = (
    "They were trained too. Convert that file first, with --origin-hf-dir BASE --fill-from-origin '*', and then this "
    "save with the result as its origin and with --leave-behind {name}"
)


@dataclass(frozen=True)
class Choice:
    """What the user has said of such files."""

    leave_behind: Patterns = Patterns()  # noqa: RUF009 (a tuple)
    carry: Patterns | None = None
    """None where the output has no place for them."""


def of_save(checkpoint: Checkpoint, choice: Choice) -> dict[str, Location]:
    """The weight files of a save that go out as they are, each with the other files of its subfolder."""
    save, surroundings = checkpoint.save, checkpoint.surroundings
    known_places = {save.folder, save.home, *surroundings, *(save.folder / name for name in checkpoint.own_entries)}
    found: dict[str, Location] = {}
    for home in () if save.is_file else dict.fromkeys([save.folder, save.home, *surroundings]):
        names = [name for name in storage.names(home) if home / name not in known_places]
        known = [*filter(HEADS.fullmatch, names), *_module_files(home, names)]
        others = _weights(home, "", names, choice) if home in (save.folder, save.home) else ()
        found = _carried(home, known, [name for name in others if name not in known], choice) | found
    return found


def of_origin(home: Location, own: Collection[str], choice: Choice, is_frozen: bool) -> dict[str, Location]:
    """Those of the origin that the run has no `own` version of. A head fits only the weights it was trained with."""
    names = storage.names(home)
    modules = [] if any("/" in name for name in own) else _module_files(home, names)
    replaced = {name.partition("/")[0] for name in (*own, *_module_files(home, names))}
    others = [name for name in _weights(home, "", names, choice) if name.partition("/")[0] not in replaced]
    heads = list(filter(HEADS.fullmatch, others)) if is_frozen else []
    return _carried(home, modules + heads, [name for name in others if name not in heads], choice)


def _carried(home: Location, known: list[str], others: list[str], choice: Choice) -> dict[str, Location]:
    found = [name for name in (*known, *others) if not choice.leave_behind.match(name)]
    if choice.carry is None:
        if weights := list(filter(WEIGHT_FILE.fullmatch, found)):
            cause = f"it holds weights beside the model, and the output has no place for them: {some(weights)}"
            raise Refusal(home, cause, f"To go on without them, add {_flags('--leave-behind', weights)}")
        return {}
    if unknown := [name for name in others if not choice.carry.match(name)]:
        raise Refusal(home, f"it holds weights beside the model: {some(unknown)}", _advice(unknown))
    subfolders = sorted({name.partition("/")[0] for name in others if "/" in name})
    found += (f"{one}/{name}" for one in subfolders for name in _files(home / one))
    return {name: home / name for name in found if not choice.leave_behind.match(name) and _is_there(home, name)}


def _is_there(home: Location, name: str) -> bool:
    """Weights are often links into a cache or a shared disk, so a weight file's link is followed."""
    return bool(WEIGHT_FILE.fullmatch(name)) or side_files.is_own_file(home, name)


def _flags(flag: str, names: Sequence[str]) -> str:
    patterns = dict.fromkeys(name if "/" not in name else name.partition("/")[0] + "/*" for name in names)
    return " ".join(f"{flag} {shlex.quote(pattern)}" for pattern in patterns)


def _advice(names: Sequence[str]) -> str:
    if names[0] in _LLAVAS:
        return _IN_TWO_STEPS.format(name=names[0])
    return (
        f"If that is the model to convert, name it as the input. To copy them beside the model, add "
        f"{_flags('--carry', names)}. If the model does not need them, add {_flags('--leave-behind', names)}"
    )


def _files(subfolder: Location) -> list[str]:
    return [name for name in storage.files_under(subfolder) if not any(map(file_names.is_private, name.split("/")))]


def _module_files(home: Location, names: list[str]) -> list[str]:
    """Those in the subfolders that sentence-transformers loads."""
    if MODULE_LIST not in names:
        return []
    path = home / MODULE_LIST
    listed = parse_json(b'{"modules":%s}' % SourceFile(path).whole(limits.JSON_BYTES), path)["modules"]
    paths = [module.get("path") for module in listed if isinstance(module, dict)] if isinstance(listed, list) else []
    subfolders = (name for name in names if name in paths and not file_names.is_private(name))
    return [f"{one}/{name}" for one in subfolders for name in _files(home / one)]


def _weights(home: Location, prefix: str, names: list[str], choice: Choice) -> Iterator[str]:
    """The files below `home` that hold weights, but for the model's own, the trainer's, and other saves."""
    own = {path.name for path in folder.weight_files(home)} if not prefix and folder.has_weights(names) else ()
    for name in names:
        path = home / prefix / name
        if name in own or file_names.is_private(name) or TRAINER_STATE.fullmatch(name):
            continue
        if WEIGHT_FILE.fullmatch(name):
            is_other = TORCH_WEIGHTS.fullmatch(name) and (prefix or not SAME_MODEL.fullmatch(name))
            if is_other and not choice.leave_behind.match(prefix + name) and _holds_weights(path):
                yield prefix + name
        elif "." not in name and prefix.count("/") < _DEEPEST and not _is_model_again(name, prefix):
            inside = storage.names(path)
            if inside and not storage.is_link(path) and not _is_another_save(home, path, inside):
                yield from _weights(home, f"{prefix}{name}/", inside, choice)


def _is_model_again(name: str, prefix: str) -> bool:
    return bool(file_names.SAVE.fullmatch(name) or (not prefix and file_names.SAME_MODEL_FOLDER.fullmatch(name)))


def _is_another_save(home: Location, subfolder: Location, names: list[str]) -> bool:
    """Such as `final/`. A subfolder with a model of another type is a part of this one, such as its speech codec."""
    if {receipt.NAME, "trainer_state.json", ADAPTER_CONFIG}.intersection(names):
        return True
    if CONFIG not in names or not folder.has_weights(names) or not storage.is_file(home / CONFIG):
        return False
    return bool(read_json(subfolder / CONFIG).get("model_type") == read_json(home / CONFIG).get("model_type"))


def _holds_weights(path: Location) -> bool:
    if path.suffix in (".safetensors", ".distcp") or not storage.is_file(path):
        return True
    with watching():  # so that the receipt does not count it as read
        try:
            leaves = list(torch_file.leaves(torch_file.read(path).tree, path))
        except Refusal:  # such as tokenised text
            return torch_file.is_cut_short(path)
    floats = (keys for keys, value in leaves if isinstance(value, Lazy) and value.dtype.floating)
    return not all(prefixes.is_trainer_state(dotted(keys)) for keys in floats)
