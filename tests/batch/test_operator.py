"""History, alerts, the link, finding runs, `redo`, the forecast, and what `status` costs."""

import codecs
import json
import os
import shutil
import time
from datetime import datetime
from unittest import mock

import pytest

import ckptjobs
from ckptjobs.batch import manifest
from ckptjobs.core.errors import in_units
from tests.batch.inline import DAY
from tests.batch.project import RECORD_AFTER, RECORD_ALERT, metrics
from tests.engine.faults.every_call import Calls
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok


def test_status_has_times_and_filters_and_hides_what_was_pruned(nightly):
    nightly.save(100, 200)
    nightly.save(7, run="other")
    nightly.damage(7, run="other")
    nightly.write(runs=["dense", "other"], keep={"last": 1})
    nightly("run")

    def shown(**flags):
        return [line.split()[:3] for line in nightly("status", **flags).out.splitlines()[1:-1]]

    pruned, done, refused = ["dense", "100", "pruned"], ["dense", "200", "done"], ["other", "7", "refused"]
    assert shown() == [done, refused]
    assert shown(all=True) == [pruned, done, refused]
    assert shown(state="pruned, Refused") == [pruned, refused]
    assert shown(run="other") == [refused]
    assert (nightly.is_well(only="dense"), nightly.is_well(state="done")) == (True, False)
    assert_refused(nightly("status", state="dnoe"), "done")
    item = nightly.item(200)
    assert abs(datetime.fromisoformat(item["ended"]).timestamp() - nightly.now) < 2 and 0 <= item["seconds"] < 2
    assert f"{datetime.fromisoformat(item['ended']):%Y-%m-%d %H:%M}  0s" in nightly("status").out


def test_history_and_logs_reach_earlier_attempts_and_a_reason_outlives_its_source(nightly):
    nightly.save(100, 200)
    nightly.damage(100)
    nightly.damage(200)
    nightly.write(after=RECORD_AFTER)
    nightly("run")
    nightly.wait(40 * DAY)
    nightly.save(200)
    shutil.rmtree(nightly.source(100))
    nightly("run")

    assert nightly.item(100)["state"] == "missed" and "cut short" in nightly.item(100)["reason"]
    events = [(event["iteration"], event["attempt"], event["what"]) for event in nightly.history()]
    assert events == [(100, 1, "refused"), (200, 1, "refused"), (200, 2, "done"), (100, None, "missed")]
    assert (
        len(nightly.history(since="1d"))
        == len(nightly.history(since=f"{datetime.fromtimestamp(nightly.now - DAY):%F}"))
        == 2
    )
    assert "cut short" in nightly.ok("history").out.splitlines()[2]
    assert "cut short" in nightly.ok("logs", "dense", 200, attempt=1).out
    assert "cut short" not in nightly.ok("logs", "dense").out
    assert_refused(nightly("logs", "dense", 200, attempt=3), "no attempt 3")
    assert_refused(nightly("history", since="7"), "36h")

    with open(min(nightly.home.glob("state/nightly/history/*")), "a") as file:
        file.write('{"time": 1, "ru')
    assert "damaged" in nightly.ok("history").err and len(nightly.history()) == 4
    (nightly.home / "state/nightly/history/2099-01.jsonl").write_text('{"version": 2}')
    assert_refused(nightly("history"), "2099-01.jsonl", "Upgrade")


@pytest.mark.parametrize("keys", [{"keep": {"last": 2}}, {"iterations": "latest", "output": "serve"}])
def test_the_ledger_does_not_grow_with_the_nights(nightly, keys):
    nightly.write(**keys)
    counts = []
    for night in range(1, 13):
        nightly.save(night)
        shutil.rmtree(nightly.source(night - 2), ignore_errors=True)
        nightly.ok("run")
        counts.append(len(json.loads((nightly.home / "state/nightly/ledger.json").read_text())["items"]))
    assert max(counts) <= 2
    assert [event["iteration"] for event in nightly.history() if event["what"] == "done"] == list(range(1, 13))


def test_on_failure_hears_of_each_trouble_once_and_again_if_it_failed_itself(nightly):
    nightly.save(100, 200)
    nightly.damage(200)
    nightly.write(on_failure=["sh", "-c", f"test -e mended && {RECORD_ALERT[2]}", *RECORD_ALERT[3:]])
    assert "`on_failure` (sh) exited with status 1" in nightly("run").err
    (nightly.home / "mended").touch()
    for _ in range(2):
        nightly("run")
        item = nightly.item(200)
        assert nightly.alerts() == [("dense", "200", "refused", item["reason"], item["log"])]

    nightly.ok("skip", "dense", 200)
    shutil.rmtree(nightly.output(100))
    shutil.rmtree(nightly.home / "runs")
    for _ in range(2):
        nightly("submit")
        assert [alert[1:3] for alert in nightly.alerts()[1:]] == [("100", "missed"), ("", "refused")]


def test_a_name_and_a_reason_with_quotes_and_a_newline_stay_text(nightly):
    name = 'it\'s "a"\n$(touch pwned) \\n {run} é'
    nightly.save(100, 200, run=name)
    nightly.damage(200, run=name)
    nightly.write(runs=["*"], on_failure=RECORD_ALERT, link="serve/{run}")
    nightly("run")

    reason = nightly.item(200, name)["reason"]
    assert [alert[:4] for alert in nightly.alerts()] == [(name, "200", "refused", reason)] and '"a"' in reason
    result = nightly("status", prometheus=True)
    samples = [(metric, labels, value) for metric, labels, value in metrics(result.out) if value]
    values = {(metric, labels.get("run"), labels.get("state")): value for metric, labels, value in samples}
    assert result.status == 1 and ("ok", None, None) not in values and ("run_ok", name, None) not in values
    assert [values["items", name, state] for state in ("done", "refused")] == [1, 1]
    assert values["newest_iteration", name, None] == 100
    assert [labels["reason"] for metric, labels, _ in samples if metric == "trouble"] == [reason[:300]]
    assert len(nightly("status").out.splitlines()) == 4
    assert (nightly.home / "serve" / name).resolve() == nightly.output(100, name)
    assert not list(nightly.home.rglob("pwned"))


def test_the_link_never_goes_backwards_but_follows_a_rollback(nightly):
    link = nightly.home / "serve/dense"
    nightly.save(100, 200, 300)
    nightly.write(iterations=[200], link="serve/{run}", after=["sh", "-c", "readlink serve/dense >> after.log"])
    nightly.ok("run")
    nightly.write(link="serve/{run}", after=["sh", "-c", "readlink serve/dense >> after.log"])
    nightly.ok("run")
    nightly.ok("redo", "dense", 100, local=True)
    assert nightly.after_calls() == [f"../hf/dense/0000{at}" for at in (200, 200, 300, 300)]

    nightly.save(150)
    nightly.ok("run")
    assert_same_tensors(hf_weights(link), nightly.saved["dense", 150])
    shutil.rmtree(nightly.home / "runs")
    nightly.write(link="serve/{run}", finished=True)
    nightly.ok("run")
    assert link.resolve() == nightly.output(150)

    shutil.rmtree(nightly.output(150))
    nightly.ok("skip", "dense", 150)
    nightly.ok("run")
    assert link.resolve() == nightly.output(150) and "which is gone" in nightly("status").out
    link.unlink()
    link.mkdir()
    assert_refused(nightly("run"), link, "no symbolic link")


def test_a_new_link_is_made_at_once_and_is_never_absent_while_it_is_switched(nightly):
    link = nightly.home / "newest"
    nightly.save(100)
    nightly.write(keep={"last": 1})
    nightly.ok("run")
    nightly.write(keep={"last": 1}, link="newest")
    assert not nightly.is_well()
    nightly.ok("submit")
    nightly.save(200)

    class Watch(Calls):
        def through(self, name, target, call):
            assert os.path.basename(readlink(link)) in listdir(nightly.home / "hf/dense")
            return call()

    readlink, listdir = os.readlink, os.listdir
    with Watch(nightly.home).installed():
        nightly.ok("run")
    assert (link.resolve(), nightly.outputs()) == (nightly.output(200), [200])


def test_a_pattern_finds_new_runs_and_misses_those_that_go(nightly):
    teams = nightly.home / "teams"

    def train(team, run, iteration):
        nightly.save(iteration, run=run)
        (teams / team / "logs").mkdir(parents=True, exist_ok=True)
        (nightly.home / "runs" / run).rename(teams / team / run)

    def states(**flags):
        return [(item["run"], item["iteration"], item["state"]) for item in nightly.items(**flags)]

    nightly.write(input="teams/*/{run}", runs={"all": {}, "c": {"input": "teams/red/c", "output": "own/{iteration}"}})
    assert_refused(nightly("run"), "no folder that holds a save")
    train("red", "a", 1)
    train("red", "c", 3)
    nightly.ok("run")
    train("blue", "b", 2)
    nightly.ok("run", only="all")
    nightly.assert_converted(1, run="a")
    nightly.assert_converted(2, run="b")
    assert states() == [("c", 3, "done"), ("a", 1, "done"), ("b", 2, "done")]
    assert [event["run"] for event in nightly.history(only="all") if event["attempt"]] == ["a", "b"]

    train("blue", "a", 9)
    assert_refused(nightly("run"), "blue/a", "named 'a' too")
    assert nightly.outputs("a") == [1]
    shutil.rmtree(teams / "blue/a")
    (teams / "blue/b").rename(teams / "red/b")
    assert "nothing to convert" in nightly.ok("run").out
    shutil.rmtree(teams / "red/b")
    assert states(only="b") == [("b", 2, "done"), ("b", None, "refused")]
    nightly.ok("skip", "b")
    assert nightly.is_well()


@pytest.mark.parametrize(
    ("keys", "mention"),
    [
        ({"input": "teams/*/{run}", "output": "hf/{iteration}"}, "Put {run} into `output`"),
        ({"input": "teams/*/{run}", "link": "newest"}, "Put {run} into `link`"),
        ({"input": "teams/**/{run}"}, "one name"),
        ({"input": "{run}/{iteration}/*"}, "above"),
        ({"input": "teams/*/dense"}, "together with {run}"),
        ({"runs": ["a", "b"], "link": "newest"}, "one link"),
        ({"link": "serve/{iteration}"}, "placeholder"),
        ({"max_age": 2}, "36h"),
        ({"finished": "soon"}, "true or false"),
        ({"on_failure": "mail me"}, "`on_failure` must be a list"),
    ],
)
def test_a_wrong_key_is_refused(nightly, keys, mention):
    nightly.write(**keys)
    assert_refused(nightly("run"), mention)


@pytest.mark.parametrize("text", ["36h", "1d12h", "1.5d", "1 day 12 hours", "36 H", "2160m"])
def test_a_span_as_people_type_it(nightly, text):
    nightly.write(max_age=text)
    assert manifest.load(nightly.manifest).runs["dense"].max_age == 36 * 3600


OLD = (
    "version: 1\nruns:\n    dense:  # ours\n        job: convert\n        input: runs/dense\n        output: hf/dense\n"
)
FLOW = '{"version": 1, "runs": {"dense": {"job": "convert", "input": "runs/dense", "output": "hf/dense"}}}'


@pytest.mark.parametrize(
    "data",
    [
        OLD.encode(),
        OLD.rstrip().encode(),
        f"{OLD}\n# for all\ndefaults: {{iterations: all}}\n".replace("hf/dense", "hf/{iteration}").encode(),
        codecs.BOM_UTF8 + f"# é\n{OLD}".replace("\n", "\r\n").encode(),
        f"---\n{OLD}...\n".encode("utf-8-sig"),
        FLOW.encode(),
    ],
    ids=range(6),
)
def test_init_adds_a_run_and_changes_nothing_else(nightly, data):
    nightly.save(100, 200, run="new: run")
    nightly.manifest.write_bytes(data)
    nightly.manifest.chmod(0o640)
    line = ("init", nightly.home / "runs/new: run", nightly.manifest)
    assert_refused(cli(*line), "--add")

    ok(*line, add=True, origin_hf_dir=nightly.home / "base")

    now = nightly.manifest.read_bytes()
    start = next((at for at, byte in enumerate(data) if now[at] != byte), len(data))
    assert now.endswith(data[start:]) and nightly.manifest.stat().st_mode & 0o777 == 0o640
    nightly.ok("run", only="new: run")
    assert nightly.outputs("new: run") == ([100, 200] if b"defaults" in data else [200])
    nightly.assert_converted(200, run="new: run")
    assert_refused(cli(*line, add=True), "--name")


def test_redo_converts_a_done_a_pruned_or_a_passed_over_item_and_no_other(nightly):
    nightly.save(100, 200)
    nightly.write(iterations="latest", keep={"last": 1}, after=RECORD_AFTER)
    nightly.ok("run")
    nightly.save(300)
    nightly.ok("run")
    weights = nightly.output(300) / "model.safetensors"
    weights.write_bytes(weights.read_bytes())
    nightly.save(400)

    for iteration in (300, 200, 100):
        nightly.ok("redo", "dense", iteration, local=True)

    assert nightly.after_calls() == [str(nightly.output(at)) for at in (200, 300, 300, 200, 100)]
    nightly.ok("run")
    assert nightly.outputs() == [100, 200, 300, 400]
    nightly.assert_converted(100, 200)
    assert "for you to delete" in nightly.item(200)["reason"]
    shutil.rmtree(nightly.output(200))
    assert (nightly.states()[200], nightly.is_well()) == ("pruned", True)
    shutil.rmtree(nightly.source(200))
    assert_refused(nightly("redo", "dense", 200, local=True), "no finished save")
    assert_refused(nightly("redo", "dense", 5, local=True), "no finished save")


def test_a_redo_that_fails_is_not_hidden_by_the_old_output(nightly):
    nightly.save(100)
    nightly.write()
    nightly.ok("run")
    nightly.damage(100)
    assert_refused(nightly("redo", "dense", 100, local=True), "cut short")
    assert nightly.states() == {100: "refused"}
    nightly.assert_converted(100)


def test_the_forecast_gives_the_sizes_that_come(nightly):
    nightly.save(100, 200, 300, 500)
    nightly.write(keep={"last": 2, "every": 200}, options={"dtype": "float32"})
    said = nightly.ok("submit", dry_run=True).out
    with mock.patch("shutil.disk_usage", lambda path: shutil._ntuple_diskusage(10**6, 0, 200_000)):
        result = nightly("submit", dry_run=True)
    assert result.status == 1 and "200.0 kB is free" in result.err

    nightly.ok("run")
    size = sum(path.stat().st_size for path in nightly.output(500).iterdir() if path.name != "ckptjobs.json")
    assert nightly.outputs() == [200, 300, 500]
    assert f"total: {in_units(3 * size)} to write, and {in_units(3 * size)} kept" in said
    assert f"{in_units(size)} every 200 iterations" in said and "free: " in said
    assert [in_units(size) in line for line in said.splitlines()[1:4]] == [True] * 3


def test_verify_takes_a_manifest_and_finds_a_bit_that_status_cannot(nightly):
    nightly.save(100, 200)
    nightly.write()
    nightly.ok("run")
    weights = nightly.output(100) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x7f")
    assert nightly.is_well()
    result = ckptjobs.verify(nightly.manifest)
    assert not result["ok"] and [(one["iteration"], one["ok"]) for one in result["outputs"]] == [
        (100, False),
        (200, True),
    ]


class Slow(Calls):
    """Each call waits, as on a network file system. `alone` counts those that began while no other was waiting."""

    def __init__(self, root):
        super().__init__(root)
        self.alone = self._waiting = 0

    def _fails(self, name, path):
        with self._lock:
            self.alone += not self._waiting
            self._waiting += 1
        time.sleep(0.01)
        with self._lock:
            self._waiting -= 1
        return super()._fails(name, path)


@pytest.mark.parametrize("command", ["status", "submit"])
def test_status_and_an_idle_submit_cost_a_few_requests_an_item_and_overlap_them(nightly, command):
    count = 40
    nightly.save(*range(1, count + 1))
    nightly.write(keep={"last": count}, max_age="1w")
    nightly.ok("run")
    nightly.touch(nightly.home / "runs")
    nightly.ok("submit")

    calls = Slow(nightly.home)
    with calls.installed():
        nightly.ok(command)

    # The save: stat, list, stat of its index. The receipt: two stats, open, two reads. Three files: a stat each.
    of_items = sum("000" in path for _, path, _ in calls.seen)
    others = len(calls.seen) - of_items
    assert count <= of_items <= 11 * count and others <= 80
    assert calls.alone <= others + of_items // 5
    assert not [path for _, path, _ in calls.seen if path.endswith(".distcp")]
