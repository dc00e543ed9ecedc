"""Telling which form a checkpoint's optimizer is in, and reading it under the weights' canonical names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, some
from ckptjobs.models.family import Family
from ckptjobs.models.training import adam, masters
from ckptjobs.models.training.adam import MOMENTS, WEIGHTS_ALONE, Group, Optimizer, Trained
from ckptjobs.models.training.masters import mismatch
from ckptjobs.models.training.state import Tensors
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT32
from ckptjobs.trainers.agreement import brief
from ckptjobs.trainers.megatron.checkpoint import Degrees, MegatronFiles
from ckptjobs.trainers.megatron.cuts import Cuts
from ckptjobs.trainers.megatron.dist import Distributed
from ckptjobs.trainers.megatron.legacy import OPTIMIZER_FILE, Legacy
from ckptjobs.trainers.megatron.optimizer import flat, groups, keyed, numbered, order, ranks
from ckptjobs.trainers.megatron.optimizer.groups import Link, SavedGroup

Slots = Mapping[str, Tensors]

_BY_CHUNKS = "16-bit remainders fit any weight, so the order rests on the args, and on the chunks' sizes, which fit"
_BY_SIZE = "16-bit remainders fit any weight, so the order rests on the args, and on the tensors' sizes, which fit"


class SavedOptimizer:
    def __init__(self, files: MegatronFiles) -> None:
        assert isinstance(files, Distributed | Legacy)
        self.files, self.args, self.where = files, files.args, files.folder
        if not files.optimizer_bytes():
            raise adam.absent(self.where)
        if files.format == "fsdp_dtensor":
            fix = f"Save it with --ckpt-format torch_dist. Or: {WEIGHTS_ALONE}"
            raise Refusal(self.where, "we read no optimizer state from the fsdp_dtensor format", fix)
        if self.args.get("optimizer") not in (None, "adam", "adamw"):
            raise adam.not_adam(brief(self.args["optimizer"]), self.where)
        if self.args.get("fp8_param_gather") or self.args.get("fp4_param"):
            cause = "its weights were held in FP8 or FP4, so they cannot show that the masters are theirs"
            raise Refusal(self.where, cause, WEIGHTS_ALONE)

    @cached_property
    def chain(self) -> list[Link]:
        """As the first rank saved it."""
        saved = groups.chained(self.files.common.get("optimizer"))
        if isinstance(self.files, Distributed):
            saved = self._items(self.files) or saved
        chain = [Link.of(one, self.where) for one in saved]
        if not any(link.groups for link in chain):
            raise Refusal(self.where, "its optimizer has no parameter groups", WEIGHTS_ALONE)
        return chain

    @property
    def groups(self) -> list[SavedGroup]:
        return [group for link in self.chain for group in link.groups]

    @staticmethod
    def _items(files: Distributed) -> list[dict[str, Any]]:
        """In the flat forms each rank saves its groups and its loss scale as objects."""
        found: dict[int, dict[str, Any]] = {}
        keys = filter(None, map(flat.RANK_KEY.fullmatch, files.stored.objects))
        for key in sorted(keys, key=lambda key: int(key[3])):
            link, kind = found.setdefault(int(key[2] or 0), {}), key[4].partition("/")[0]
            if kind in ("optimizer", "grad_scaler") and kind not in link:
                link[kind] = flat.item(files.stored, key[0])
        return [found.get(number, {}) for number in range(max(found, default=-1) + 1)]

    @cached_property
    def form(self) -> str:
        files = self.files
        if isinstance(files, Legacy):
            has_own_file = storage.exists(files.folder / files.stages[0][0] / OPTIMIZER_FILE)
            is_distributed = has_own_file or not any(link.state for link in self.chain)
            return OPTIMIZER_FILE if is_distributed else "not distributed"
        if keyed.is_among(files.stored):
            first = groups.chained(files.common.get("optimizer"))[0]
            stated = first.get("param_state_sharding_type") if isinstance(first, dict) else None
            return brief(stated) if stated else "not distributed"
        return "dp_reshardable" if any(".bucket_idx_" in key for key in files.stored) else "dp_zero_gather_scatter"

    def read(self, weights: Tensors, family: Family | None = None) -> Optimizer:
        """`weights` are all of the checkpoint's, with the vocabulary still padded."""
        made = self._groups()
        slots = dict(self._slots(weights, Cuts(weights, family)))
        remainders = self._remainders(slots["master"], weights)
        trained, unsure = {}, []
        for name in filter(weights.__contains__, slots["exp_avg"]):
            weight = weights[name]
            master = slots["master"].get(name, weight if weight.dtype is FLOAT32 else None)
            if master is None or name not in slots["exp_avg_sq"]:
                raise mismatch(self.where, f"{name} has only a part of its state")
            if name in remainders:
                master = masters.FromRemainders(master, weight, name, self.where)
            possible = groups.possible_groups(name, groups.axes_of_one(name, weight.ndim), self.groups, self.args)
            if len({made[id(group)] for group in possible}) > 1:
                unsure.append(name)
            exp_avg, exp_avg_sq = (slots[moment][name] for moment in MOMENTS)
            trained[name] = Trained(master, exp_avg, exp_avg_sq, made[id(possible[0])])
        used = {state.group for state in trained.values()}
        listed = [group for group in dict.fromkeys(made.values()) if group in used]
        optimizer = Optimizer.of(weights, trained, listed, self._step(), self.where)

        left_behind = ["the loss scale"] if any(link.grad_scaler for link in self.chain) else []
        guess = f"which of several groups {some(unsure, 3)} are in (they get the first that suits them)"
        samples = self.args.get("consumed_train_samples")
        optimizer = replace(optimizer, form=self.form, left_behind=left_behind, guesses=[guess] if unsure else [])
        if remainders:
            optimizer = replace(optimizer, proof=_BY_CHUNKS if self.form == "dp_reshardable" else _BY_SIZE)
        return replace(optimizer, samples=samples if type(samples) is int else None)

    def _groups(self) -> dict[int, Group]:
        """By the `id` of the saved one. Those that differ only in being for experts become one."""
        made, distinct = {}, dict[object, Group]()
        for saved in self.groups:
            group = Group.of(saved, self.where, decoupled=self.args.get("decoupled_weight_decay") is not False)
            kind = groups.decays(saved), group.initial_lr, *group.settings.values()
            made[id(saved)] = distinct.setdefault(kind, group)
        return made

    def _step(self) -> int:
        """A group that is empty on the first rank keeps the step at which it was loaded, so the highest counts."""
        steps = [group.get("step") for group in self.groups]
        for link in self.chain:
            steps.append(link.state.get("common_step"))
            steps += [state.get("step") for state in link.state.values() if isinstance(state, dict)]
        numbers = [adam.number(step, "step", self.where) for step in steps if step is not None]
        return adam.one_step(sorted(numbers)[-1:], self.where)

    def _remainders(self, saved: Tensors, weights: Tensors) -> set[str]:
        """The names whose `param` is a remainder. The forms that gather store it as a whole number in float32."""
        narrow = [name for name in saved if name in weights and weights[name].dtype is BFLOAT16]
        if self.args.get("use_precision_aware_optimizer") and any(masters.are_whole(saved[n]) for n in narrow[:3]):
            return set(narrow)
        return {name for name in narrow if saved[name].dtype.name == "int16"}

    def _slots(self, weights: Tensors, cuts: Cuts) -> Slots:
        files = self.files
        if isinstance(files, Distributed):
            return keyed.read(files) if keyed.is_among(files.stored) else self._in_flat_buffers(files, weights, cuts)
        holdings = ranks.of_legacy(files)
        if self.form == OPTIMIZER_FILE:
            run = flat.Run(weights, holdings, self.chain, files.degrees, self.args, self.where)
            return self._whole(run.read(flat.RankFiles(files)), weights, files.degrees, cuts)
        return self._whole(numbered.read(files, holdings), weights, files.degrees, cuts)

    def _whole(
        self, saved: Mapping[str, Mapping[ranks.Rank, Tensors]], weights: Tensors, degrees: Degrees, cuts: Cuts
    ) -> Slots:
        slots = {slot: ranks.whole(by_rank, weights, degrees, cuts, self.where) for slot, by_rank in saved.items()}
        if missing := [name for name in filter(ranks.is_parameter, weights) if name not in slots["master"]]:
            raise mismatch(self.where, f"no rank saved one for {some(missing)}")
        return slots

    def _in_flat_buffers(self, files: Distributed, weights: Tensors, cuts: Cuts) -> Slots:
        """Where the args leave the order open, the first whose sizes fit and whose masters look right is taken."""
        if files.degrees is None:
            cause = "its optimizer is in flat buckets, and it has no args to say which ranks held what"
            raise Refusal(self.where, cause, "Save it with --dist-ckpt-optim-fully-reshardable.")
        form = flat.Buckets(files.stored) if self.form == "dp_reshardable" else flat.Gathered(files.stored)
        refusals = []
        for build in order.builds(self.args, weights):
            try:
                holdings = ranks.of_dist(files, weights, files.degrees, cuts, build)
                run = flat.Run(weights, holdings, self.chain, files.degrees, self.args, self.where)
                slots = self._whole(run.read(form), weights, files.degrees, cuts)
                if not order.states_its_build(self.args, weights):
                    self._sample(slots["master"], weights)
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                return slots
        raise refusals[0]

    def _sample(self, saved: Tensors, weights: Tensors) -> None:
        if self._remainders(saved, weights):
            cause = "its masters are 16-bit remainders, which prove no order, and its args do not give the order"
            raise Refusal(self.where, cause, "Use a save whose args have transformer_impl and moe_grouped_gemm.")
        for name, master in saved.items():
            masters.sample(master, weights[name], name, self.where)
