"""Coverage-guided fuzzing: `pip install atheris`, then `python -m tests.fuzz PARSER SECONDS`.

An input that raises anything but a refusal, takes 10 seconds, or needs 2 GB is a finding, and is saved in the
working folder. Add it to `FOUND` in test_fuzz.py once it is mended.
"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

name, seconds = sys.argv[1:3]
with atheris.instrument_imports(include=["ckptjobs", "yaml"], enable_loader_override=False):
    import ckptjobs.engine.execute
    import ckptjobs.jobs.fsdp_to_hf
    from tests.fuzz import targets

if name == "dcp_metadata":
    import ckptjobs.hf.modeling.architecture  # noqa: F401  (or the first input that needs transformers would time out)

logging.disable()
home = Path(tempfile.mkdtemp(prefix="ckptjobs-fuzz-"))
subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", home, name], check=True)
limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=2048", "-max_len=8192", "-seed=1"]
atheris.Setup(
    [sys.argv[0], *limits, "-print_final_stats=1", *sys.argv[3:], str(home / "corpus")],
    lambda data: targets.attempt(name, home, data),
)
atheris.Fuzz()
