PYTHON ?= python3
CORES ?= all
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DVC_NO_ANALYTICS := 1
# The install compiles nothing, so each process would otherwise compile torch and transformers anew.
unexport PYTHONDONTWRITEBYTECODE
# The tests fork a large process for every job, which takes half the time if its heap is in huge pages.
FAST_FORKS := PYTHONMALLOC=malloc GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864
IN_PARALLEL := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: release test lint test-oldest test-real bench zoo

release: .venv/ready
	.venv/bin/snakemake --cores $(CORES) results/release/apple

test: lint
	$(FAST_FORKS) .venv/bin/pytest $(IN_PARALLEL)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/snakefmt --check Snakefile rules examples
	@if command -v mvn > /dev/null || [ -n "$$CI" ]; then mvn --batch-mode --quiet --file clients/kotlin ktlint:check; \
	else echo "Java and Maven are not installed, so the Kotlin library is neither linted nor tested."; fi

test-oldest: .venv/ready
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile -r envs/requirements-oldest.txt -r envs/requirements-dev.txt -e .
	$(FAST_FORKS) .venv-oldest/bin/pytest $(IN_PARALLEL)

# Needs the network; the Slurm and conda tests name what else they need. `ONLY` takes pytest's arguments, to run a part.
test-real: .venv/ready
	$(FAST_FORKS) .venv/bin/pytest -m real -s $(ONLY)

bench: release .llama/bin .optimum/bin
	.venv/bin/python benchmarks/gate.py
	.venv/bin/python benchmarks/from_id.py .optimum/bin/optimum-cli
	.venv/bin/python benchmarks/slow_jobs.py
	.venv/bin/python benchmarks/int4.py .llama/bin
	.venv/bin/python benchmarks/rebuild.py
	.venv/bin/python benchmarks/relink.py
	.venv/bin/python benchmarks/clients.py
	.venv/bin/python benchmarks/executor.py
	.venv/bin/python benchmarks/averaging.py
	.venv/bin/python benchmarks/norm_cap.py
	.venv/bin/python benchmarks/accuracy.py
	.venv/bin/python benchmarks/int8.py
	.venv/bin/python benchmarks/convolutions.py
	.venv/bin/python benchmarks/runner.py
	.venv/bin/python benchmarks/vendor_rounding.py
	.venv/bin/python benchmarks/int4_scale.py

.optimum/bin:
	$(PYTHON) -m venv .optimum
	.optimum/bin/pip install --quiet 'optimum-onnx[onnxruntime]==0.1.0' 'sentence-transformers<6' pillow "$$(grep ^torch== envs/requirements.txt)"

.llama/bin:
	micromamba create --yes --quiet --prefix $(CURDIR)/.llama --channel conda-forge 'llama.cpp=*=cpu*'

# About an hour on two cores. It goes on where it was stopped; delete .zoo/results to begin again.
zoo: .venv/ready
	$(FAST_FORKS) PYTHONPATH=tests .venv/bin/python -m zoo $(ZOO)

.venv/ready: pyproject.toml envs/requirements.txt envs/requirements-dev.txt envs/requirements-vendors.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -r envs/requirements.txt -r envs/requirements-dev.txt -e .
	for vendor in coreai-torch onnxruntime-qnn; do \
	  .venv/bin/pip install --quiet --no-compile -c envs/requirements.txt -c envs/requirements-vendors.txt $$vendor \
	    || echo "$$vendor does not install on this machine, so the tests of its target are skipped."; \
	done
	touch $@
