"""What transformers' Trainer writes into `trainer_state.json`, and which of its saves are the best and the final."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from ckptjobs import storage
from ckptjobs.core.errors import Refusal
from ckptjobs.storage.location import Location
from ckptjobs.storage.sources import read_json
from ckptjobs.trainers.agreement import section
from ckptjobs.trainers.same_weights import same_weights
from ckptjobs.trainers.save import Save, order

NAME = "trainer_state.json"
_SAME_COPY = 60  # seconds between the files of one copy of a run


class NotYet(Refusal):
    """Training has to go on before there is such a save."""


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 10**18 else None


@dataclass(frozen=True)
class TrainerState:
    step: int | None
    last_step: int | None
    """Where training is to end, or where it was stopped early."""
    best: str | None
    """The name of that save's folder."""

    @property
    def goes_on(self) -> bool:
        return self.step is not None and self.last_step is not None and self.step < self.last_step


def read(folder: Location) -> TrainerState | None:
    if not storage.is_file(folder / NAME):
        return None
    data = read_json(folder / NAME)
    step, best = _count(data.get("global_step")), data.get("best_model_checkpoint")
    stopped = section(data, "stateful_callbacks", "TrainerControl", "args").get("should_training_stop")
    last_step = step if stopped else _count(data.get("max_steps"))
    return TrainerState(step, last_step, PurePath(best).name if isinstance(best, str) else None)


def _newest_state(top: Save, finished: Sequence[Save], word: str) -> TrainerState:
    state = read(finished[-1].home if finished else top.home)
    if state is None and not (finished or top.finished):
        raise NotYet(top.home, "no save is finished", "Wait for one.")
    if state is None:
        cause = f"its newest save has no {NAME}, in which transformers' Trainer says which model is the {word}"
        raise Refusal(top.home, cause, "Choose an iteration by its number.")
    return state


def best(top: Save, finished: Sequence[Save]) -> Save:
    """`top` is the run's own folder, and `finished` are its saves, oldest first."""
    state = _newest_state(top, finished, "best")
    if state.best is None:
        fix = "Train with `metric_for_best_model` and an evaluation, or choose an iteration by its number."
        raise (NotYet if state.goes_on else Refusal)(top.home, f"its {NAME} names no best save", fix)
    for save in finished:
        if save.home.name == state.best:
            return save
    cause = f"its best save, {state.best}, is gone or damaged"
    raise Refusal(top.home, cause, "Restore it, or choose an iteration by its number.")


def _is_from_before(top: Save, finished: Sequence[Save]) -> bool:
    """`save_model()` may have left the model of an earlier training at the top, or with it the best model."""
    newest, own = finished[-1], read(top.home)
    if own and own.step and own.step < order(newest.iteration):
        return True
    if (top.saved_at or 0) < (newest.saved_at or 0) - _SAME_COPY:
        return True
    return any(same_weights(top, save) for save in finished[:-1])


def final(top: Save, finished: Sequence[Save]) -> Save:
    """The model that training ended with: at the top, or else in its last save."""
    if top.finished and not (finished and read(finished[-1].home)):
        return top
    state, newest = _newest_state(top, finished, "final"), finished[-1] if finished else top
    if top.finished and not _is_from_before(top, finished) and not same_weights(top, newest):
        return replace(top, iteration=state.last_step or newest.iteration)
    if state.goes_on or not finished:
        cause = f"training has not ended: it is at step {state.step} of {state.last_step}"
        raise NotYet(top.home, cause, "Wait for it, or choose an iteration by its number.")
    return newest
