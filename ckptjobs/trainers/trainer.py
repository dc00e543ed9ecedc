"""What ckptjobs asks of a trainer. docs/adding-a-trainer.md walks through writing one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ckptjobs.core.errors import Refusal
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats.dcp import Header
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights import matching, prefixes, vocabulary
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models import lora
from ckptjobs.models.family import Family
from ckptjobs.models.training.adam import WEIGHTS_ALONE, Optimizer
from ckptjobs.models.training.state import State
from ckptjobs.storage.location import Location
from ckptjobs.tensors.lazy import Lazy
from ckptjobs.trainers import ema
from ckptjobs.trainers.own_names import olmo_settings, renaming
from ckptjobs.trainers.save import Save


@dataclass(frozen=True)
class Description:
    """What `inspect` shows. None is what the checkpoint does not say."""

    format: str
    model: Mapping[str, Lazy | Header]
    """The model's tensors, without the trainer's own."""
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    ranks: int | None = None
    family: str | None = None
    optimizer_bytes: int = 0


@dataclass(frozen=True)
class Selection:
    """What the user has said about finding the model in a checkpoint."""

    prefix: str | None = None
    drop: Patterns = field(default_factory=Patterns)
    megatron_flags: Mapping[str, Any] = field(default_factory=dict)
    dequantize: bool = False
    dtype: str | None = None
    """What `--dtype` asks for, so that dequantised weights are rounded only once."""
    family: Family | None = None
    """A user's own, in place of the one that the model's type names."""
    glu_rows: Literal["halves", "interleaved"] | None = None
    model_type: str | None = None
    tokenizer: Location | None = None
    optimizer: bool = False
    ema: str | None = None


class Checkpoint:
    """One save, opened. As it stands, this class suits a save with transformers' names, or those of `own_names`."""

    def __init__(self, save: Save, format: str, state: State | None = None) -> None:
        self.save, self.format = save, format
        self.surroundings = save.surroundings
        """Where the trainer may have left a config, a tokenizer or an adapter's settings."""
        self.own_entries: Collection[str] = ()
        """Files and folders of the save that the reader knows, which are therefore no weights beside the model."""
        self._state = state

    @property
    def state(self) -> State:
        """Whole tensors under the trainer's own names."""
        if self._state is None:
            self._state = self._read_state()
        return self._state

    def _read_state(self) -> State:
        """For a subclass that gives no state at first, because `format` and its own facts cost less to find."""
        raise NotImplementedError

    @property
    def has_lora(self) -> bool:
        return lora.has_factors(self.state.weights)

    def read_optimizer(self) -> Optimizer:
        """Adam's state under the names of `state.weights`, from headers. Refused if there is none that can be moved."""
        raise Refusal(self.save.folder, f"we read no optimizer state from the {self.format} format", WEIGHTS_ALONE)

    def selected(self, selection: Selection) -> State:
        """The state, with the optimizer if that is asked for."""
        return replace(self.state, optimizer=self.read_optimizer()) if selection.optimizer else self.state

    def describe(self) -> Description:
        model = {name: tensor for name, tensor in self.state.weights.items() if not prefixes.is_trainer_state(name)}
        return Description(self.format, model)

    def run_files(self, selection: Selection) -> RunFiles:
        return RunFiles(self.surroundings, self.save.root, selection.tokenizer)

    def trained_vocab_size(self, run: RunFiles, origin_size: int) -> int | None:
        """How many rows of the vocabulary the run's own files account for, if they say."""
        return vocabulary.trained_size(run, self.state.weights, origin_size)

    def derived_model(self, selection: Selection, vocab_size: int | None) -> ModelFolder | None:
        """What stands in for the origin, if the trainer's own settings say enough."""
        return None

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        """The model under the origin's names."""
        where = self.save.folder
        state = ema.chosen(self.selected(selection), selection.ema, where)
        naming = renaming.naming_of(state.weights, origin)
        if naming is None:
            return matching.find(state, origin, selection.prefix, where)
        found = renaming.find(naming, state, origin, selection.prefix, selection.drop, where)
        if naming.trainer == "OLMo-core":
            return replace(found, differences=olmo_settings.differences(self.surroundings, origin.config))
        return found


class OwnNamesOnly(Checkpoint):
    """Of a trainer whose models have no Hugging Face counterpart that we know."""

    def find_model(self, origin: Origin, selection: Selection) -> Found:
        cause = f"a {self.format} checkpoint has no Hugging Face names"
        raise Refusal(self.save.folder, cause, "Use it with a checkpoint of its own kind, and without an origin.")


class Trainer(ABC):
    """All that is known of one trainer's checkpoints. `registry.TRAINERS` has an instance of each."""

    name: str
    """As a message calls it: "this is a Megatron checkpoint"."""
    options: frozenset[str] = frozenset({"prefix", "ema", "lora", "lora_alpha", "lora_config"})
    """Of the options of `convert` that suit only some inputs, those that suit this one."""
    save_names: tuple[str, ...] = ()
    """Regular expressions for a save's name in its run's folder. The first group is the iteration."""
    model_folders: tuple[str, ...] = ()
    """Subfolders of a save in which the model may be."""
    trackers: tuple[str, ...] = ()
    """Files in a run's folder that name its newest finished save."""
    links: tuple[str, ...] = ()
    """Links in a run's folder that lead to its newest finished save."""
    needs_tracker: bool = False
    """Nothing but the tracker shows that a save is finished, so a job never takes the newest save without one."""

    tensor_files: tuple[str, ...] = ()
    """Regular expressions for the names of a save's files that hold tensors, the optimizer's too."""
    index_files: tuple[str, ...] = ()
    """The same for those that describe the tensors. A save is known again by what both kinds hold."""
    side_files: tuple[str, ...] = ()
    """The same for other files that reach the output, or that show a save to be finished."""
    part_folders: tuple[str, ...] = ()
    """The same for a save's subfolders that hold such files."""

    def job_for(self, save: Save, has_origin: bool = True) -> str:
        """The job that converts this save, which `inspect`, `init` and other jobs' refusals name."""
        return "convert"

    def weight_files(self, save: Save) -> list[str]:
        """By names alone, the files in `save.folder` that hold weights. A DCP folder is known without this."""
        return []

    def is_writing(self, save: Save) -> bool:
        """Whether the save shows a sign that this trainer has not finished it. Every trainer is asked of every save."""
        return False

    def iteration_inside(self, home: Location) -> Iteration | None:
        """The iteration of a run's entry whose name gives none, such as `last.ckpt`. None if it is no save."""
        return None

    def recognises(self, save: Save) -> bool:
        """Override this where other trainers' files have the same names."""
        return bool(self.weight_files(save))

    @abstractmethod
    def read(self, save: Save) -> Checkpoint:
        """Headers alone. A save that is damaged or not whole is refused."""
