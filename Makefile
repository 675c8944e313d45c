# The first interpreter that is 3.14 or later. pyenv refuses to run here if it lacks the version in
# .python-version, so each name is also tried from the root directory.
PRINT_PATH := import sys; assert sys.version_info >= (3, 14); print(sys.executable)
PYTHON ?= $(or $(shell for name in python3 python3.15 python3.14; do for directory in . /; do \
  (cd $$directory && $$name -c '$(PRINT_PATH)' 2>/dev/null) && exit; done; done), \
  $(error Python 3.14 or later was not found; set PYTHON to its path))
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: install demo test faults lint docs harbor containers servers bench

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	rm -rf build/demo
	PATH="$(BIN):$$PATH" docs/examples/demo.sh build/demo

test: install
	$(BIN)/pytest --numprocesses auto

# Inject every fault into every command, and run long races. `make test` runs a seeded sample.
faults: install
	FORGESTORE_TEST_LONG=1 $(BIN)/pytest --numprocesses auto tests/invariants

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -m tests.helpers.reference_docs

# Harbor is the oracle for some tests. It pins a release of its hub client that some package
# indexes lack. The tests never contact the hub, so uv overrides that pin.
harbor: build/harbor/bin/harbor

build/harbor/bin/harbor:
	$(PYTHON) -m venv build/harbor
	build/harbor/bin/pip install --quiet uv
	echo 'harbor-framework-client[tus]' >build/harbor/overrides.txt
	build/harbor/bin/uv pip install --quiet --python build/harbor/bin/python \
	  --overrides build/harbor/overrides.txt 'harbor==0.32.*'

# podman is an oracle for image archives, Harbor needs Compose, and only a recent git writes
# reftables. Debian's versions are too old.
containers: build/containers/bin/podman build/git/bin/git

build/git/bin/git:
	micromamba create -q -y -p $(CURDIR)/build/git -c conda-forge 'git>=2.48'

build/containers/bin/podman:
	micromamba create -q -y -p $(CURDIR)/build/containers -c conda-forge podman=5 docker-compose

# The servers for the tests of remotes.
servers: build/servers/bin/minio

build/servers/bin/minio:
	micromamba create -q -y -p $(CURDIR)/build/servers -c conda-forge minio-server garage gitea

build/dvc/bin/dvc:
	$(PYTHON) -m venv build/dvc
	build/dvc/bin/pip install --quiet 'dvc[s3]'

# Without apt-get or root, peers that are not installed are left out.
bench: install build/dvc/bin/dvc
	-command -v restic && command -v borg && command -v git-lfs \
	  && command -v skopeo && command -v pigz && command -v debootstrap \
	  || { apt-get update -qq && apt-get install -y -qq restic borgbackup git-lfs skopeo pigz debootstrap; }
	$(BIN)/python -m compileall -q forgestore cli
	PATH="$$PATH:$(CURDIR)/build/dvc/bin" $(BIN)/python -m tests.benchmarks --write docs/performance.md
