"""Which files of a folder go out beside a model's weights and config."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, natural
from ckptjobs.engine import receipt
from ckptjobs.hf import file_names
from ckptjobs.hf.file_names import CARD, CONFIG, NEEDED, SAVE, WEIGHT_FILE
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile

_TEMPLATES = "additional_chat_templates"
_MISTRALS_CONFIG = "params.json"  # it describes consolidated.safetensors, and some releases of vLLM prefer it
_WORD = re.compile(r"[\w.-]+")


def listed(folder: Location, by_name: bool = False) -> dict[str, Location]:
    """All but the config and the weights. Of a trainer's folder, or with `by_name`, only those that a model needs."""
    names = storage.names(folder)
    found = _needed(folder, names) if by_name or file_names.is_trainers_folder(names) else _all(folder, "", names)
    kept = (name for name in found if name not in (CONFIG, _MISTRALS_CONFIG))
    return {name: folder / name for name in sorted(kept, key=natural)}


def _needed(folder: Location, names: list[str]) -> Iterator[str]:
    """The known names, and then any file that the model's settings or code mention."""
    templates = storage.names(folder / _TEMPLATES) if _TEMPLATES in names else []
    others = {name for name in names if not (file_names.is_private(name) or WEIGHT_FILE.fullmatch(name))}
    todo = [name for name in others if NEEDED.fullmatch(name) or CARD.fullmatch(name) or name == CONFIG]
    others.difference_update(todo)
    todo += filter(NEEDED.fullmatch, (f"{_TEMPLATES}/{name}" for name in templates))
    while todo:
        name = todo.pop()
        if not is_own_file(folder, name):
            continue
        yield name
        if name.endswith(("config.json", ".py")):
            mentioned = _mentioned_in(folder / name, others)
            others.difference_update(mentioned)
            todo += mentioned


def _mentioned_in(path: Location, names: Iterable[str]) -> list[str]:
    """Code is named as `from .layers import` or as `layers.Block`, and any other file by its whole name."""
    text = SourceFile(path).whole(limits.JSON_BYTES).decode(errors="replace")
    if path.name == CONFIG and '"model_type"' not in text:  # it is a trainer's, and names the training data
        return []
    pattern = r"from \.(\w+)|from \. import (\w+)" if path.suffix == ".py" else r'"(?:[\w./-]+--)?(\w+)\.[A-Z]\w*"'
    code = {f"{found[found.lastindex or 0]}.py" for found in re.finditer(pattern, text)}
    words = set(_WORD.findall(text))
    return [name for name in names if name in code or (name in words and "." in name and not name.endswith(".py"))]


def _all(root: Location, prefix: str, names: list[str]) -> Iterator[str]:
    for name in names:
        if file_names.is_private(name) or WEIGHT_FILE.fullmatch(name):
            continue
        path = root / prefix / name
        if is_own_file(root, prefix + name):
            yield prefix + name
        elif not storage.is_link(path) and (inside := storage.names(path)) and not _is_another_save(path, inside):
            yield from _all(root, f"{prefix}{name}/", inside)


def _is_another_save(folder: Location, names: list[str]) -> bool:
    if receipt.NAME in names or file_names.is_trainers_folder(names) or folder.suffix == ".ckptjobs":
        return True
    if SAVE.fullmatch(folder.name):
        return any(WEIGHT_FILE.fullmatch(Path(name).name) for name in storage.files_under(folder))
    return any(map(WEIGHT_FILE.fullmatch, names)) and (CONFIG in names or file_names.ADAPTER_CONFIG in names)


def is_own_file(root: Location, name: str) -> bool:
    """Whether this is a file of the model. A link may lead anywhere, as to a key or to the training data."""
    path = root / name
    steps = (Path(name), *Path(name).parents[:-1])
    if not (isinstance(root, Path) and any(storage.is_link(root / step) for step in steps)):
        return storage.is_file(path)
    target, home, is_needed = storage.real(root / name), storage.real(root), NEEDED.fullmatch(name)
    if target.is_relative_to(home):
        is_safe = not any(map(file_names.is_private, target.relative_to(home).parts))
    else:
        is_safe = _is_in_hub_cache(target) or bool(is_needed and target.name == path.name)
    if is_safe and storage.is_file(target):
        return True
    if is_needed:
        cause = f"this is a link to {target}, which {'is no file of the model' if not is_safe else 'does not exist'}"
        raise Refusal(path, cause, "Put the file itself in the link's place, or remove the link.")
    return False


def _is_in_hub_cache(target: Location) -> bool:
    return target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
