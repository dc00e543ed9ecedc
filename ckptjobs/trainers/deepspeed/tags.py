"""DeepSpeed's folders, by their names. A save is a tag's folder, and `latest` beside it names the newest."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, natural, some
from ckptjobs.storage.location import Location, absolute
from ckptjobs.storage.sources import RESTORE
from ckptjobs.trainers.save import LATEST, Save, tracker_text

LATEST_UNIVERSAL = "latest_universal"
TRACKERS = (LATEST, LATEST_UNIVERSAL)
DEFAULT_TAG = "global_step([0-9]{1,18})"
FIXED_TAG = re.compile(r"checkpoint|pytorch_model(_[0-9]+)?")
"""Lightning and accelerate give each save a folder of its own, with such a tag in it for each model."""
SAT_TAG = re.compile(r"[0-9]+|release")
UNIVERSAL = "zero"
"""The subfolder of a universal checkpoint that has a folder for each parameter."""

_MODEL_FILE = re.compile(r"(zero_pp_rank_[0-9]{1,9}_)?mp_rank_[0-9]{2,9}_model_states\.pt")
_OPTIMIZER_FILE = re.compile(r"(bf16_)?zero_pp_rank_[0-9]{1,9}_mp_rank_[0-9]{2,9}_optim_states\.pt")
_MP_RANK = re.compile(r"(?<=_mp_rank_)[0-9]+")
WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"


@dataclass(frozen=True)
class Tag:
    folder: Location
    names: list[str]

    @classmethod
    def at(cls, folder: Location) -> "Tag":
        return cls(folder, storage.names(folder))

    @property
    def name(self) -> str:
        return absolute(self.folder).name

    @property
    def root(self) -> Location:
        """Where the tracker lies, and where the Trainer leaves its config."""
        return absolute(self.folder).parent

    @cached_property
    def model_files(self) -> list[str]:
        """Our universal checkpoints have the first model file under each stage's name."""
        if self.is_universal and WHOLE_MODEL_FILE in self.names and f"zero_pp_rank_0_{WHOLE_MODEL_FILE}" in self.names:
            return [WHOLE_MODEL_FILE]
        return sorted(filter(_MODEL_FILE.fullmatch, self.names), key=natural)

    @cached_property
    def optimizer_files(self) -> list[str]:
        return sorted(filter(_OPTIMIZER_FILE.fullmatch, self.names), key=natural)

    @property
    def has_rank_files(self) -> bool:
        return bool(self.model_files or self.optimizer_files)

    @property
    def is_stage_3(self) -> bool:
        """Only then has each rank a model file."""
        return any(name.startswith("zero_pp_rank_") for name in self.model_files)

    @property
    def is_universal(self) -> bool:
        return UNIVERSAL in self.names and not self.optimizer_files

    @cached_property
    def sequence_parallel_names(self) -> dict[str, str]:
        """Each ZeRO rank's usual file name -> the one that it has here. Empty unless Ulysses named the files.

        Under Ulysses, DeepSpeed 0.18 puts the sequence-parallel rank after `mp_rank`, and each ZeRO rank still saves
        once. Under tensor parallelism each saves once for every `mp_rank`.
        """
        files = [name for name in (*self.model_files, *self.optimizer_files) if "zero_pp_rank_" in name]
        by_usual = {_MP_RANK.sub("00", name): name for name in files}
        return by_usual if len(by_usual) == len(files) and by_usual.keys() != set(files) else {}

    def _as_named_here(self, usual: Iterable[str]) -> list[str]:
        return [self.sequence_parallel_names.get(name, name) for name in usual]

    @property
    def first_model_file(self) -> Location:
        return self.folder / self.model_files_of(1)[0]

    def model_files_of(self, ranks: int) -> list[str]:
        """Those that a save on so many ranks has."""
        if self.is_stage_3:
            return self._as_named_here(f"zero_pp_rank_{rank}_{WHOLE_MODEL_FILE}" for rank in range(ranks))
        return [WHOLE_MODEL_FILE]

    def optimizer_files_of(self, ranks: int) -> list[str]:
        in_bfloat16 = [name for name in self.optimizer_files if name.startswith("bf16_")]
        lead = "bf16_" if 2 * len(in_bfloat16) > len(self.optimizer_files) else ""
        return self._as_named_here(f"{lead}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks))

    def require_exactly(self, wanted: list[str], found: list[str], ranks: int) -> list[Location]:
        if missing := sorted(set(wanted) - set(found), key=natural):
            raise Refusal(self.folder, f"saved on {ranks} ranks, but these files are missing: {some(missing)}", RESTORE)
        if spare := sorted(set(found) - set(wanted), key=natural):
            cause = f"saved on {ranks} ranks, so these files are from another save: {some(spare)}"
            raise Refusal(self.folder, cause, "Remove the stale files, or choose another iteration.")
        return [self.folder / name for name in wanted]


def latest(root: Location) -> str | None:
    """The tag that the tracker in this folder names."""
    tracker = next(filter(storage.is_file, (root / name for name in TRACKERS)), None)
    return tracker_text(tracker) if tracker else None


def _tag_inside(save: Save) -> str | None:
    """The tracker's, or before there is a tracker the only one."""
    names = save.names
    if any(tracker in names for tracker in TRACKERS):
        name = latest(save.folder)
        return name if name in names and not SAT_TAG.fullmatch(name) else None
    found = [name for name in names if FIXED_TAG.fullmatch(name) or re.fullmatch(DEFAULT_TAG, name)]
    return found[0] if len(found) == 1 else None


def of(save: Save) -> Tag | None:
    """The save itself, or the tag inside it, as in a Trainer's `checkpoint-20` or Lightning's `last.ckpt`."""
    tag = Tag(save.folder, save.names)
    if not tag.has_rank_files and (name := _tag_inside(save)):
        tag = Tag.at(save.folder / name)
    return tag if tag.has_rank_files else None


def is_one_of_several_models(folder: Location) -> bool:
    """accelerate saves each model under a tag of its own, and `latest` names whichever came last."""
    return bool(FIXED_TAG.fullmatch(folder.name)) and storage.is_dir(folder.parent / "pytorch_model_1")


def require_one_model(save: Save) -> None:
    models = list(filter(FIXED_TAG.fullmatch, save.names))
    if len(models) > 1:
        raise Refusal(save.folder, f"it holds several models, under the tags {some(models)}", "Choose one with --tag.")


def named(path: Location, name: str) -> Location:
    """The folder of the tag with this name: `path`, one in it, or one in a save of the Trainer's run that it is."""
    inside = storage.names(path)
    if name in inside:
        return path / name
    if storage.real(path).name == name or not storage.exists(path):
        return path
    deeper = [path / entry / name for entry in inside if storage.is_dir(path / entry / name)]
    if len(deeper) == 1:
        return deeper[0]
    if deeper:
        cause = f"several of its saves have the tag {name}: {some(tag.parent.name for tag in deeper)}"
        raise Refusal(path, cause, "Name one of those folders as the input.")
    there = [entry for entry in inside if Tag.at(path / entry).has_rank_files]
    fix = f"The tags here are {some(there, 8)}." if there else "Name a DeepSpeed run's folder, or leave out --tag."
    raise Refusal(path, f"--tag asks for {name}, but there is no such tag", fix)
