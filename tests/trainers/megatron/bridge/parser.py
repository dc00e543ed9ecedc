"""Megatron-LM's own parser: `python -m tests.trainers.megatron.bridge.parser LINES.json ARGS.json`.

For each command line it gives the plain values among the `args` that a run would save, and the words that it rejects.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import warnings
from pathlib import Path

import torch

from tests.trainers.megatron.bridge import stand_ins

_TRAINING = ["--micro-batch-size", "1", "--seq-length", "8", "--tokenizer-type", "NullTokenizer"]


def _is_plain(value):
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)


def main(lines, out):
    os.environ.update(TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1")
    warnings.simplefilter("ignore")
    stand_ins.install()
    torch.cuda.get_device_capability = lambda: (9, 0)
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    results = {}
    for name, words in json.loads(lines.read_text()).items():
        args, rejected = parser.parse_known_args([*words, *_TRAINING])
        vars(args).update(rank=0, world_size=1, _is_global_batch_size_explicitly_specified=False)
        with contextlib.redirect_stdout(io.StringIO()):
            arguments.validate_args(args)
        results[name] = {"args": {key: value for key, value in vars(args).items() if _is_plain(value)}}
        results[name]["rejected"] = rejected
    out.write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
