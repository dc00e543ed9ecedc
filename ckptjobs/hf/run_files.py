"""The side files of an output: the origin's, replaced by the run's own wherever those mean something else."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ckptjobs import storage
from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal, some
from ckptjobs.hf import side_files, tokenizer
from ckptjobs.hf.config import text_section
from ckptjobs.hf.file_names import CARD, CONFIG, GENERATION_CONFIG, PROCESSOR, QUANTIZER_FILES, TEMPLATE, TOKENIZER
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.tokenizer import Tokenizer
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import SourceFile, read_json

Content = Location | dict[str, Any] | str
"""A file to copy, or the JSON or text to write."""

_SUBFOLDERS = ("huggingface", ".hf_metadata", "tokenizer")  # verl, NeMo Automodel, Megatron-Bridge
_NO_MEANING = re.compile(r"_.*|transformers_version|use_cache|output_(attentions|hidden_states)|processor_class")
_NESTING = "processor_config.json"
_NESTED = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
"""transformers 5 saves under these keys of `_NESTING` what version 4 saves in files of their own."""
TOKEN_ID = re.compile(r"\w+_token_(id|index)")


class RunFiles:
    """What a trainer saved beside its weights. Nothing is read until it is asked for."""

    def __init__(
        self, surroundings: Sequence[Location], root: Location | None = None, tokenizer: Location | None = None
    ) -> None:
        """`root` is the run's folder, where a tokenizer is often saved once. `tokenizer` is the user's choice."""
        self._surroundings, self._root, self._chosen = surroundings, root, tokenizer

    @cached_property
    def folders(self) -> dict[Location, list[str]]:
        return dict(_with_subfolders(self._surroundings))

    @cached_property
    def model(self) -> ModelFolder | None:
        """The folder in which the trainer described its model, if it did."""
        for folder, names in self.folders.items():
            model = ModelFolder(folder, is_saved_by_trainer=True)
            if CONFIG in names and isinstance(model.config.get("model_type"), str):
                return model
        return None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self._chosen:
            return Tokenizer(self._chosen)
        places = list(self.folders.items())
        if self._root and not any(tokenizer.is_among(names) for _, names in places):
            places = list(_with_subfolders([self._root]))
        return next((Tokenizer(folder) for folder, names in places if tokenizer.is_among(names)), None)

    @cached_property
    def files(self) -> dict[str, Location]:
        """The side files. The innermost folder's come first, and a tokenizer is never a mix of two folders'."""
        found: dict[str, Location] = {}
        for folder in self.folders:
            found = side_files.listed(folder, by_name=True) | found
        if self.tokenizer:
            own = _only(side_files.listed(self.tokenizer.folder, by_name=True), _is_tokenizers)
            replaced = _is_tokenizers if self._chosen or tokenizer.templates(own) else TOKENIZER.fullmatch
            found = _only(found, lambda name: not replaced(name)) | own
        return _only(found, lambda name: not CARD.fullmatch(name) and name not in QUANTIZER_FILES)


def _with_subfolders(folders: Sequence[Location]) -> Iterator[tuple[Location, list[str]]]:
    for outer in folders:
        names = storage.names(outer)
        yield outer, names
        for name in _SUBFOLDERS:
            if name in names:
                yield outer / name, storage.names(outer / name)


def _is_tokenizers(name: str) -> bool:
    return bool(TOKENIZER.fullmatch(name) or TEMPLATE.fullmatch(name))


def _only(files: Mapping[str, Location], keep: Callable[[str], object]) -> dict[str, Location]:
    return {name: path for name, path in files.items() if keep(name)}


def _same_bytes(ours: Mapping[str, Location], theirs: Mapping[str, Location]) -> bool:
    def content(path: Location) -> bytes:
        return SourceFile(path).whole(limits.JSON_BYTES)

    return ours.keys() == theirs.keys() and all(
        path == theirs[name] or content(path) == content(theirs[name]) for name, path in ours.items()
    )


def _meant(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _differing_keys(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    keys = (key for key in {**ours, **theirs} if not _NO_MEANING.fullmatch(key))
    return [key for key in keys if _meant(ours.get(key)) != _meant(theirs.get(key))]


def _processor_parts(files: Mapping[str, Location]) -> dict[str, dict[str, Any]]:
    """The settings by the file that version 4 keeps them in."""
    parts = {name: read_json(path) for name, path in files.items() if PROCESSOR.fullmatch(name)}
    for file, keys in _NESTED.items():
        for key in keys:
            if isinstance(parts.get(_NESTING, {}).get(key), dict):
                parts[file] = parts[_NESTING].pop(key)
    return parts


class SideFiles:
    """The files of an output, and the ids of special tokens for its config."""

    def __init__(self, run: RunFiles, origin: Origin) -> None:
        self._run, self._origin, self._theirs = run, origin, origin.model.side_files()
        self.files: dict[str, Content] = dict(self._theirs)
        self.from_run: list[str] = []
        """What differs from the origin, in words."""
        self.token_ids: dict[str, Any] = {}
        self.has_runs_tokenizer = False
        self._take_tokenizer()
        self._take_token_ids()
        self._take_generation_config()
        self._take_processor()
        self._take_others()

    def _take_tokenizer(self) -> None:
        run, origin = self._run.files, self._theirs
        ours, theirs = (_only(files, TOKENIZER.fullmatch) for files in (run, origin))
        if not ours and not any(map(TEMPLATE.fullmatch, run)):
            return
        if _same_bytes(_only(run, _is_tokenizers), _only(origin, _is_tokenizers)):
            return
        differences = self._tokenizer_differences(ours, theirs)
        own, inherited = tokenizer.templates(run), tokenizer.templates(origin)
        known = {(name, text) for (_, name), text in inherited.items()}
        has_new_template = any((name, text) not in known for (_, name), text in own.items())
        if differences:
            self.from_run.append(f"the tokenizer ({some(differences)})")
            self.has_runs_tokenizer = True
        if has_new_template:
            self.from_run.append("the chat template")
            self._remove(TEMPLATE.fullmatch)
        if not (differences or has_new_template):
            return
        if self._run.tokenizer:
            self._remove(TOKENIZER.fullmatch)
        self.files |= _only(run, _is_tokenizers)
        # A processor reads no template from a tokenizer's settings, and the origin's settings may be gone.
        needs_files = not own or (has_new_template and any(map(TEMPLATE.fullmatch, origin)))
        for (file, name), text in (own or inherited).items() if needs_files else ():
            if file == tokenizer.SETTINGS and re.fullmatch(r"[\w-]+", name):
                is_default = name == "default"
                self.files["chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"] = text

    def _tokenizer_differences(self, ours: dict[str, Location], theirs: dict[str, Location]) -> list[str]:
        if _same_bytes(ours, _only(theirs, ours.__contains__)):
            return []
        if not tokenizer.is_among(list(theirs)):
            return ["the origin has none"]
        if self._run.tokenizer is None:
            return ["its settings"]
        from ckptjobs.hf.modeling.loaded_settings import tokenizer_differences

        return tokenizer_differences(self._run.tokenizer.folder, self._origin.folder, self._origin.trust_remote_code)

    def _remove(self, matches: Callable[[str], object]) -> None:
        self.files = {name: content for name, content in self.files.items() if not matches(name)}

    def _take_token_ids(self) -> None:
        """From the run's config, or else where its tokenizer has other special tokens than the origin's."""
        config = self._origin.config
        stated = {**config, **{key: value for key, value in text_section(config).items() if value is not None}}
        if self._run.model:
            saved = self._run.model.config
            pairs = [*text_section(saved).items(), *saved.items()]
            ours = {key: value for key, value in pairs if TOKEN_ID.fullmatch(key) and value is not None}
            stated |= {key: value for key, value in config.items() if value is not None}
        elif self.has_runs_tokenizer and self._run.tokenizer:
            has_one = tokenizer.is_among(list(self._theirs))
            before = Tokenizer(self._origin.folder).special_ids() if has_one else {}
            now = self._run.tokenizer.special_ids()
            ours = {key: value for key, value in now.items() if value not in (None, before.get(key))}
            ours = {key: value for key, value in ours.items() if value not in _as_list(stated.get(key))}
        else:
            return
        self.token_ids = {key: value for key, value in ours.items() if _meant(value) != _meant(stated.get(key))}
        self.from_run += [f"{key} {value}" for key, value in self.token_ids.items()]

    def _take_generation_config(self) -> None:
        """`generate` takes its stop tokens from here, and not from the config."""
        ours, theirs = (files.get(GENERATION_CONFIG) for files in (self._run.files, self._theirs))
        if ours and ours != theirs:
            keys = _differing_keys(read_json(ours), read_json(theirs)) if theirs else ["the origin has none"]
            if keys:
                self.files[GENERATION_CONFIG] = ours
                self.from_run.append(f"{GENERATION_CONFIG} ({some(keys)})")
        elif theirs and not ours and (ids := {k: v for k, v in self.token_ids.items() if k in tokenizer.TOKEN_IDS}):
            settings = read_json(theirs)
            if "eos_token_id" in ids:
                stops = [*_as_list(ids["eos_token_id"]), *_as_list(settings.get("eos_token_id"))]
                ids["eos_token_id"] = _meant(list(dict.fromkeys(stops)))
            self.files[GENERATION_CONFIG] = settings | ids

    def _take_processor(self) -> None:
        files = _only(self._run.files, PROCESSOR.fullmatch)
        if _same_bytes(files, _only(self._theirs, files.__contains__)):
            return
        ours, theirs = _processor_parts(files), _processor_parts(self._theirs)
        keys = [key for file, part in ours.items() for key in _differing_keys(part, theirs.get(file, {}))]
        if not keys:
            return
        self.from_run.append(f"the processor ({some(dict.fromkeys(keys))})")
        # Each version of transformers must find the run's settings where it looks first.
        self.files |= {file: part for file, part in (theirs | ours).items() if file in ours or file not in self.files}
        if _NESTING in theirs and _NESTING not in ours:
            self.files[_NESTING] = theirs[_NESTING]
        self.files |= files

    def _take_others(self) -> None:
        """Such as the model's own code, which the run may have edited."""
        for name, path in self._run.files.items():
            if _is_tokenizers(name) or PROCESSOR.fullmatch(name) or name == GENERATION_CONFIG:
                continue
            if not _same_bytes({name: path}, _only(self._theirs, name.__eq__)):
                self.files[name] = path
                self.from_run.append(name)

    def require_rows_for_tokens(self, rows: object) -> None:
        """Some published tokenizers have a few tokens too many, which stay as they are."""
        own, before = self._run.tokenizer, text_section(self._origin.config).get("vocab_size")
        if type(rows) is not int or not (self.has_runs_tokenizer or rows != before):
            return
        inherited = Tokenizer(self._origin.folder) if tokenizer.is_among(list(self._theirs)) else None
        written = own if self.has_runs_tokenizer else inherited
        if written is None or written.least_size <= rows:
            return
        if rows != before or inherited is None or written.least_size > inherited.least_size:
            cause = f"this tokenizer has {written.least_size} tokens, but the model has rows for {rows}"
            fix = "Name the tokenizer that the model was trained with as --tokenizer, and leave out any --vocab-size."
            raise Refusal(written.folder, cause, fix)


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def tokenizers_differ(one: RunFiles, ones_origin: Origin, other: RunFiles, others_origin: Origin) -> list[str]:
    """In words: how the tokenizers that two runs would go out with differ, if both have one."""
    folders = [
        run.tokenizer.folder if run.tokenizer else origin.folder
        for run, origin in ((one, ones_origin), (other, others_origin))
    ]
    if folders[0] == folders[1]:
        return []
    ours, theirs = (_only(side_files.listed(folder, by_name=True), _is_tokenizers) for folder in folders)
    if not (tokenizer.is_among(list(ours)) and tokenizer.is_among(list(theirs))) or _same_bytes(ours, theirs):
        return []
    from ckptjobs.hf.modeling.loaded_settings import tokenizer_differences

    templates = [set(tokenizer.templates(files).values()) for files in (ours, theirs)]
    found = tokenizer_differences(folders[0], folders[1], others_origin.trust_remote_code)
    return [*found, "the chat template"] if all(templates) and templates[0] != templates[1] else found
