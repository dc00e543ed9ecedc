"""DeepSpeed's entry in the registry."""

from ckptjobs.core.errors import Refusal, some
from ckptjobs.engine.receipt import Iteration
from ckptjobs.formats import torch_file
from ckptjobs.storage.location import Location
from ckptjobs.storage.streams import overlapped
from ckptjobs.trainers.deepspeed import tags
from ckptjobs.trainers.deepspeed.checkpoint import DeepSpeedCheckpoint
from ckptjobs.trainers.deepspeed.model_file import ModelFile, is_deepspeeds
from ckptjobs.trainers.deepspeed.tags import Tag
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE
from ckptjobs.trainers.sat import files as sat
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Trainer


def _is_ours(tag: Tag) -> bool:
    """SAT trains with DeepSpeed and has its file names, but cuts its own models over ranks of its own."""
    if tag.is_stage_3:
        return True
    if not tag.model_files:
        return not tags.SAT_TAG.fullmatch(tag.name)
    tree = torch_file.read(tag.folder / tag.model_files[0]).tree
    return is_deepspeeds(tree) and not sat.is_trained_by_sat(tree)


def _lacks_something(tag: Tag, is_latest: bool) -> bool:
    """Some releases write `latest` as soon as rank 0 is done, so the other ranks' files are looked at even then."""
    model = ModelFile(tag.first_model_file)
    wanted = tag.model_files_of(model.ranks)
    were_deleted = is_latest and not tag.optimizer_files
    if model.has_masters and not tag.is_universal and not were_deleted:
        wanted += tag.optimizer_files_of(model.ranks)
    if not set(wanted) <= set(tag.names):
        return True
    return any(overlapped(torch_file.is_cut_short, [tag.folder / name for name in wanted]))


class DeepSpeed(Trainer):
    name = "DeepSpeed"
    options = Trainer.options | {"tag"}
    save_names = (tags.DEFAULT_TAG,)
    trackers = tags.TRACKERS
    part_folders = (tags.DEFAULT_TAG, tags.FIXED_TAG.pattern)

    def weight_files(self, save: Save) -> list[str]:
        """Every save writes its model files anew. Where the Trainer left the model beside the tag, that is enough."""
        tag = tags.of(save)
        if tag is None:
            return []
        if tag.folder == save.folder:
            return tag.model_files
        return [] if HUGGING_FACE.files_at_the_top(save) else [f"{tag.folder.name}/{name}" for name in tag.model_files]

    def is_writing(self, save: Save) -> bool:
        tag = None if "trainer_state.json" in save.names else tags.of(save)
        if tag is None:
            return False
        latest = tags.latest(tag.root)
        is_latest = latest == tag.name
        if latest is not None and not is_latest:  # the tracker has passed it, or else it is ahead
            return False
        try:
            return _is_ours(tag) and _lacks_something(tag, is_latest)
        except Refusal:
            return not tags.SAT_TAG.fullmatch(tag.name)

    def iteration_inside(self, home: Location) -> Iteration | None:
        """A tag can be any word, and so can the name of a save of Lightning's or accelerate's."""
        if tags.is_one_of_several_models(home):  # which is no later save, though it may have taken more steps
            return None
        tag = Tag.at(home)
        inside = list(filter(tags.FIXED_TAG.fullmatch, tag.names))
        if inside and not tag.model_files:
            tag = Tag.at(home / inside[0])
        if not tag.model_files:
            return None
        try:
            model = ModelFile(tag.folder / tag.model_files[0])
        except Refusal:  # it is being written, or is not DeepSpeed's
            return None
        return None if sat.is_trained_by_sat(model.tree) else model.count("global_steps")

    def recognises(self, save: Save) -> bool:
        tag = tags.of(save)
        return tag is not None and _is_ours(tag)

    def read(self, save: Save) -> DeepSpeedCheckpoint:
        tag = tags.of(save)
        if tag is None:
            cause = f"this is no DeepSpeed checkpoint: it holds {some(save.names) or 'nothing'}"
            raise Refusal(save.folder, cause, "Name a tag's folder, or the folder that holds `latest`.")
        tags.require_one_model(save)
        return DeepSpeedCheckpoint(save, tag)


DEEPSPEED = DeepSpeed()
