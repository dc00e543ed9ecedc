# Each target makes what it needs inside this folder: no root and no GPU.
PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --constraint requirements.lock
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-all lint

demo: $(VENV)/.product
	rm -rf demo-run
	python jobs/demo.py train
	ckptjobs run jobs/demo.yaml
	ckptjobs status jobs/demo.yaml
	python jobs/demo.py load

test: $(VENV)/.tests
	pytest -q -n 2 --dist loadfile $(PYTEST_ARGS)

test-all: $(VENV)/.trainers $(VENV)/.bridge $(VENV)/.minio
	pytest -q -n 2 --dist loadfile --all $(PYTEST_ARGS)

lint: $(VENV)/.tests
	ruff check .
	ruff format --check .
	mypy --strict ckptjobs
	lint-imports

$(VENV)/.product: pyproject.toml requirements.lock ckptjobs/tensors/_loops.c
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	$(VENV)/bin/python -m compileall -q ckptjobs
	touch $@

$(VENV)/.tests: $(VENV)/.product
	$(PIP) --editable '.[dev]'
	touch $@

# The tests use these trainers' models on the CPU, which needs none of the GPU, data and cloud packages that they ask for.
$(VENV)/.trainers: $(VENV)/.tests
	$(PIP) deepspeed einops torchao compressed-tensors
	$(PIP) --no-deps megatron-core ai2-olmo-core dataclass-extensions torchtune llmcompressor
	$(PIP) --no-deps torchtitan spmd_types torch_remat torch_checkpointing
	touch $@

# The tests of buckets start a real MinIO on loopback, and the benchmark races s5cmd.
$(VENV)/.minio: | $(VENV)/.product
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/minio --channel conda-forge minio-server s5cmd
	ln -sf ../minio/bin/minio ../minio/bin/s5cmd $(VENV)/bin/
	touch $@

# Megatron-Bridge judges families in the tests. It needs a newer megatron-core, so it lies apart from the other packages.
# Release 0.6.2 has the families that 0.8.0 dropped.
APART = $(VENV)/bin/python -m pip install --quiet --no-deps --ignore-requires-python --upgrade --target
$(VENV)/.bridge: | $(VENV)/.product
	$(APART) $(VENV)/bridge/0.8.0 megatron-bridge==0.8.0 megatron-core==0.21.0 omegaconf==2.4.0 pillow==13.0.0
	$(APART) $(VENV)/bridge/0.6.2 megatron-bridge==0.6.2
	$(APART) $(VENV)/mergekit mergekit==0.1.5 immutables==0.21 scipy==1.17.1
	touch $@
