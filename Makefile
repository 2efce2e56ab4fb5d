PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-server test-processor test-slurm gpu-check lint docs wheel bench zoo

demo: .venv/.base
	$(BIN)/python attack.py --config configs/demo.yaml

# ARGS="--real-data DIR" adds the tests that need real data.
test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

# MLServer needs Python 3.12 or older, so it has its own environment.
SERVER_PYTHON ?= python3.11
test-server: .venv/.dev
	test -d .venv/mlserver || $(SERVER_PYTHON) -m venv .venv/mlserver
	.venv/mlserver/bin/pip install --quiet mlserver==1.7.1
	$(BIN)/pytest -q -rs tests/models/test_served.py $(ARGS)

# Kernels, bfloat16 and seeded weights differ between processors.
test-processor: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal tests/engine tests/attacks tests/distortion tests/training \
		tests/runs/test_migrations.py tests/jobs/test_training_job.py

# Under a private Slurm of two nodes. It needs root and Slurm's programs, and skips without.
test-slurm: .venv/.dev
	bash .ci/slurm $(BIN)/pytest -q -rs -x tests/slurm/test_scheduler.py $(ARGS)

# Without a GPU it runs small, on the CPU. The job's name keeps Lightning from waiting for srun.
gpu-check: export SLURM_JOB_NAME = interactive
gpu-check: .venv/.peers
	$(BIN)/pytest -q tests/gpu/test_device.py tests/engine/test_static_shapes.py \
		tests/attacks/test_contract.py::test_cuda_results_hold_on_the_cpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds site/, and executes the tutorial notebook.
docs: .venv/.dev
	$(BIN)/mkdocs build --strict

wheel: .venv/.dev
	bash .ci/wheel

# ARGS="--model SPEC --data SPEC --limit N"
bench: .venv/.peers
	$(BIN)/python benchmarks/peers.py $(ARGS)

# ARGS="--data SPEC --half report"
zoo: .venv/.base
	$(BIN)/python -m benchmarks.zoo.run $(ARGS)

.venv/.base: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.base

# These two pin or need packages that do not install, and run without them.
.venv/.peers: .venv/.dev
	$(BIN)/pip install --quiet --no-deps adv-lib==0.2.8 torchattacks==3.5.1
	touch $@
