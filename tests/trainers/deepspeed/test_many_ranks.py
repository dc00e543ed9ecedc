"""A save of more files than a process may have open."""

import resource
import subprocess
import sys

import torch

from tests.helpers import assert_same_tensors, hf_weights, tiny_model, words
from tests.trainers.deepspeed.many_ranks import save_stage_3


def test_1024_ranks_convert_under_a_limit_of_1024_open_files(tmp_path):
    model = tiny_model(dtype=torch.float32, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "origin")
    save_stage_3(model.state_dict(), tmp_path / "run", ranks=1024)
    line = words("convert", tmp_path / "run", tmp_path / "out", origin_hf_dir=tmp_path / "origin")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    subprocess.run([sys.executable, "-m", "ckptjobs", *line], check=True, preexec_fn=limit)
    assert_same_tensors(hf_weights(tmp_path / "out"), model.state_dict())
