"""Jobs on a real MinIO, with faults from a proxy."""

import json
import multiprocessing
import os
import random
import signal
import time
import uuid

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.distributed.checkpoint import FileSystemReader, load

import ckptjobs
from ckptjobs import storage
from ckptjobs.cli import main
from ckptjobs.core.errors import Busy, Difference
from ckptjobs.core.url import located
from ckptjobs.engine.execute import Context
from ckptjobs.jobs import options_of, run
from ckptjobs.storage import claim
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, save_dcp, tiny_model
from tests.storage.minio import BUCKET, SECRET

OPENED_FIRST = {"config.json", "model.safetensors.index.json", "ckptjobs.json"}
STRIDE = 1 if os.environ.get("CKPTJOBS_TEST_EVERY_FAULT") else 7
"""All the faults take over three minutes."""


def url(key):
    return f"s3://{BUCKET}/{key}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two with the same names and sizes, and other values."""
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tiny_model(seed=seed, num_hidden_layers=1).save_pretrained(folder)
        (folder / "generation_config.json").unlink()
    return folders


@pytest.fixture
def home():
    return f"a b+c%20/{uuid.uuid4().hex[:8]}"


class Scene:
    """Each model in turn replaces the other, in two shards."""

    def __init__(self, minio, models, home):
        self.minio, self.home, self.out = minio, home, f"{home}/out"
        self.sources = [minio.upload(folder, f"{home}/in/{number}") for number, folder in enumerate(models)]
        self.weights = list(map(hf_weights, models))
        self.inputs = minio.listing(f"{home}/in")

    def words(self, turn, *more):
        return ["convert", self.sources[turn % 2], url(self.out), "--max-shard-size", "12kB", *more]

    def held(self):
        """Which model a loader would find, or None."""
        names = self.minio.listing(self.out).keys()
        if not names & OPENED_FIRST:
            return None
        shards = json.loads(self.minio.get(f"{self.out}/model.safetensors.index.json"))["weight_map"].values()
        found = {}
        for shard in set(shards):
            found |= safetensors.torch.load(self.minio.get(f"{self.out}/{shard}"))
        number = int(torch.equal(found["lm_head.weight"], self.weights[1]["lm_head.weight"]))
        assert_same_tensors(found, self.weights[number])
        assert "ckptjobs.json" not in names or names >= OPENED_FIRST
        return number

    def finish(self, turn):
        """After a fault: the output is whole or absent, and the same command ends the job and leaves nothing."""
        self.held()
        ok(*self.words(turn, "--force"))
        assert self.held() == turn % 2
        assert self.minio.uploads(self.home) == []
        assert self.minio.listing(f"{self.home}/.out.ckptjobs") == {}


@pytest.fixture
def scene(minio, models, home):
    scene = Scene(minio, models, home)
    yield scene
    assert minio.listing(f"{home}/in") == scene.inputs


def requests_of_replacing(scene, proxy):
    ok(*scene.words(0))
    proxy.aim(None)
    ok(*scene.words(0, "--force"))
    return len(proxy.requests)


def drop_own_claims(scene):
    """One that could not be deleted dies with its process, which here goes on."""
    for name in scene.minio.listing(f"{scene.home}/.out.ckptjobs/claims"):
        scene.minio.client.delete_object(Bucket=BUCKET, Key=f"{scene.home}/.out.ckptjobs/claims/{name}")


def test_each_request_fails_in_turn(scene, proxy):
    dice, failures = random.Random(0), 0
    for turn in range(1, requests_of_replacing(scene, proxy) + 1, STRIDE):
        kind = dice.choice(["503", "lost"])
        proxy.aim(lambda number, *_, turn=turn, kind=kind: kind if number == turn else None)
        result = cli(*scene.words(turn, "--force"))
        assert result.status in (0, 1) and SECRET not in result.err, (proxy.requests[turn - 1], result)
        assert result.status or scene.held() == turn % 2
        failures += result.status
        proxy.aim(None)
        drop_own_claims(scene)
        scene.finish(turn)
    assert failures > 30 // STRIDE


def _job(words, environment):
    os.environ.clear()
    os.environ.update(environment)
    os._exit(main(words))


def killed(proxy, words, when):
    """Run the command in a process that is killed as it makes the request which `when` picks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "ckptjobs.jobs.convert", "ckptjobs.storage.s3"])
    job = context.Process(target=_job, args=(words, dict(os.environ)))

    def fault(*request):
        if when(*request) and job.exitcode is None:
            os.kill(job.pid, signal.SIGKILL)

    proxy.aim(fault)
    job.start()
    job.join(60)
    proxy.aim(None)
    time.sleep(0.1)  # for the requests that were under way
    return job.exitcode == -signal.SIGKILL


def test_the_job_is_killed_at_50_seeded_moments(scene, proxy):
    moments = random.Random(0).sample(range(5, requests_of_replacing(scene, proxy) - 3), 50)
    for turn, moment in enumerate(moments[::STRIDE], 1):
        assert killed(proxy, scene.words(turn, "--force"), lambda number, *_, moment=moment: number == moment)
        scene.finish(turn)


def test_a_job_killed_as_it_publishes_goes_on_without_force_and_sends_no_part_again(scene, proxy, minio):
    assert killed(proxy, scene.words(0), lambda _, method, path: method == "POST" and "index.json?uploadId" in path)
    minio.put(f"{scene.out}/scores.json", b"mine")
    assert_refused(cli(*scene.words(0)), "not empty")
    assert_refused(cli(*scene.words(0, "--force")), "scores.json")
    minio.client.delete_object(Bucket=BUCKET, Key=f"{scene.out}/scores.json")

    assert "resuming" in ok(*scene.words(0)).err
    assert not [path for _, path in proxy.requests if "partNumber" in path]
    assert scene.held() == 0 and minio.uploads(scene.home) == []
    ok("verify", url(scene.out), values=True, load=True)


def test_the_users_objects_and_uploads_stay(scene, minio):
    keys = [f"{scene.out}/config.json", f"{scene.out}/config.json.old", f"{scene.out}-old/config.json"]
    for key in keys:
        minio.client.create_multipart_upload(Bucket=BUCKET, Key=key)
    ok(*scene.words(0))
    ok(*scene.words(1, "--force"))
    assert sorted(minio.uploads(scene.home)) == sorted(keys)

    minio.put(keys[0], edited := minio.get(keys[0]).replace(b"llama", b"LLAMA"))
    assert_refused(cli(*scene.words(0, "--force")), "edited", "config.json")
    assert minio.get(keys[0]) == edited


def test_a_source_that_is_replaced_meanwhile_is_refused_and_the_old_output_stays(minio, proxy, models, home):
    scene = Scene(minio, models, home)
    ok(*scene.words(0))

    def replace_source(number, method, path):
        if path.endswith("?uploads") and method == "POST":
            minio.put(f"{home}/in/1/model.safetensors", (models[0] / "model.safetensors").read_bytes())

    proxy.aim(replace_source)
    assert_refused(cli(*scene.words(1, "--force")), "in/1/model.safetensors", "changed")
    assert scene.held() == 0 and minio.uploads(home) == []


def test_a_download_that_breaks_off_is_tried_again(scene, proxy):
    cut = set()

    def fault(number, method, path):
        if method == "GET" and path.endswith(("safetensors", "json")) and "/in/" in path and path not in cut:
            cut.add(path)
            return "cut"
        return None

    proxy.aim(fault)
    ok(*scene.words(0))
    assert len(cut) == 2 and scene.held() == 0


@pytest.mark.parametrize("fault", ["503", "lost"])
def test_a_server_that_is_down_is_a_failure_and_never_an_absent_input(scene, proxy, fault):
    proxy.aim(lambda *request: fault)
    for words in (scene.words(0), ["inspect", scene.sources[0]], ["verify", url(scene.out)]):
        result = cli(*words)
        assert result.status == 1 and url(scene.home) in result.err, result


def test_one_writer_holds_a_prefix_even_from_another_host(minio, home, monkeypatch):
    folder = located(url(f"{home}/claims"))
    monkeypatch.setattr(claim, "HEARTBEAT", 0.1)
    monkeypatch.setattr(claim, "_ROUNDS", 1)
    with claim.Claim(folder, folder) as first:
        monkeypatch.setattr(claim, "_process_space", lambda folder: "elsewhere")
        with pytest.raises(Busy), claim.Claim(folder, folder):
            pass
        minio.client.delete_object(Bucket=BUCKET, Key=f"{home}/claims/{storage.names(folder)[0]}")
        time.sleep(0.3)
        with pytest.raises(Busy):
            first.require_held()


def test_files_of_many_parts_and_empty_ones_arrive_whole(minio, proxy, home, tmp_path):
    tiny_model(vocab_size=200_003).save_pretrained(tmp_path / "in")
    (tmp_path / "in/empty.txt").touch()
    ok("convert", tmp_path / "in", url(f"{home}/hf"))
    assert sum("model.safetensors?" in path and "partNumber" in path for _, path in proxy.requests) == 3
    assert minio.get(f"{home}/hf/empty.txt") == b""

    proxy.aim(None)
    ok("convert", url(f"{home}/hf"), url(f"{home}/dcp"), to="dcp")
    assert sum(method == "GET" and path.endswith("model.safetensors") for method, path in proxy.requests) < 15
    want = hf_weights(tmp_path / "in")
    got = {name: torch.zeros_like(tensor) for name, tensor in want.items()}
    load(got, storage_reader=FileSystemReader(minio.download(f"{home}/dcp", tmp_path / "dcp")))
    assert_same_tensors(got, want)
    assert_same_tensors({n: t[...] for n, t in ckptjobs.open_checkpoint(url(f"{home}/dcp")).items()}, want)


def test_an_origin_without_weights_is_built_by_transformers_and_nan_leaves_nothing(minio, models, home, tmp_path):
    minio.put(f"{home}/origin/config.json", (models[0] / "config.json").read_bytes())
    weights = hf_weights(models[1])
    source = minio.upload(save_dcp(weights, tmp_path / "good"), f"{home}/run/step_1")
    ok("convert", source, url(f"{home}/out"), origin_hf_dir=url(f"{home}/origin"))
    assert_same_tensors(hf_weights(minio.download(f"{home}/out", tmp_path / "out")), weights)

    weights["model.norm.weight"][3] = np.nan
    source = minio.upload(save_dcp(weights, tmp_path / "bad"), f"{home}/run/step_2")
    assert_refused(cli("convert", source, url(f"{home}/new/out"), origin_hf_dir=url(f"{home}/origin")), "NaN")
    assert minio.listing(f"{home}/new") == {} and minio.uploads(home) == []


def test_a_check_sees_the_whole_output_before_the_old_one_is_touched(scene, minio):
    ok(*scene.words(0))
    values = {"input_dir": scene.sources[1], "output_dir": url(scene.out), "max_shard_size": "12kB", "force": True}

    def check(folder):
        ok("verify", folder)
        assert scene.held() == 0

    def failing(folder):
        raise Difference("no")

    with pytest.raises(Difference):
        run("convert", options_of("convert").of(values), Context(before_publishing=failing))
    run("convert", options_of("convert").of(values), Context(before_publishing=check))
    assert scene.held() == 1 and minio.uploads(scene.home) == []
    assert minio.listing(f"{scene.home}/.out.ckptjobs") == {}
    ok("verify", url(scene.out))


def test_the_receipt_has_the_quantisation_error_of_what_other_tasks_wrote(scene):
    flags = {"input_dir": scene.sources[0], "quantize": "fp8-dynamic", "max_shard_size": "12kB"}
    alone = run("convert", options_of("convert").of(flags | {"output_dir": url(f"{scene.home}/alone")}), Context())
    for share in (0, 2), (1, 2), None:
        shared = run("convert", options_of("convert").of(flags | {"output_dir": url(scene.out)}), Context(share))
    assert shared.details["quantization"] == alone.details["quantization"]
    assert 0.01 < shared.details["quantization"]["relative_error"] < 0.04


def test_saves_in_a_bucket_are_averaged(scene, minio, tmp_path):
    ok("average", *scene.sources, output_dir=url(scene.out))
    first, second = scene.weights
    want = {name: ((first[name].float() + second[name].float()) / 2).bfloat16() for name in first}
    assert_same_tensors(hf_weights(minio.download(scene.out, tmp_path)), want)


@pytest.mark.parametrize(
    ("output", "mention"),
    [("s3://models", "whole bucket"), ("s3://none/x", "no bucket"), ("s3://a:hidden@models/x", "password")],
)
def test_an_output_that_cannot_be_is_refused(minio, models, output, mention):
    result = cli("convert", models[0], output)
    assert_refused(result, mention)
    assert "hidden" not in result.err
