PYTHON ?= python3
BIN := .venv/bin
COMMA := ,
PYTEST := -m pytest --timeout 900

.PHONY: install sweep test test-slow test-cluster test-slurm test-xla test-lowest test-gpu bench soak lint

install: .venv/installed

# Each of these installs more than the one before: raydp alone, the tools of `make test`, and those of the slow tier.
# An environment keeps the Python that made it, as making it again with another would mix the two.
define install
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("raydp needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo 'Installing into .venv. PyTorch is large, so the first time takes a few minutes.'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '$(1)'
	.ci/unpack-data .venv
endef

.venv/installed: pyproject.toml constraints.txt
	$(call install,.)
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(call install,.[dev])
	touch .venv/installed $@

.venv/installed-slow: pyproject.toml constraints.txt
	$(call install,.[dev$(COMMA)slow])
	touch .venv/installed .venv/installed-dev $@

sweep: install
	$(BIN)/raydp sweep jobs/lenet-quick.yaml

test: .venv/installed-dev
	$(BIN)/python $(PYTEST)

test-slow: .venv/installed-slow .venv-mlflow2/installed
	$(BIN)/python $(PYTEST) -m slow $(ONLY)

# A team's older tracking server. MLflow 2 does not declare the upper bounds that it needs.
.venv-mlflow2/installed:
	$(PYTHON) -m venv .venv-mlflow2
	.venv-mlflow2/bin/pip install 'mlflow==2.22.5' 'sqlalchemy<2.1' 'protobuf<6'
	touch $@

# As root. The tests' hosts, and all that runs on them, end with these namespaces.
define with_hosts
	unshare --net --mount --pid --fork --kill-child --mount-proc sh -c '$(BIN)/python $(PYTEST) -m cluster $(1); exit $$?'
endef

test-cluster: .venv/installed-dev
	$(call with_hosts,tests/hosts)

test-slurm: .venv/installed-dev
	$(call with_hosts,tests/slurm)

# torch_xla needs the oldest torch that raydp supports, so the contract runs there too.
test-xla: .venv-xla/installed
	.venv-xla/bin/python $(PYTEST) -m 'xla or not (slow or gpu or cluster)' tests/xla tests/training

.venv-xla/installed: pyproject.toml constraints-xla.txt
	test -x .venv-xla/bin/pip || $(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install -c constraints-xla.txt -e '.[xla,test]'
	.ci/unpack-data .venv-xla
	touch $@

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python $(PYTEST) --disable-warnings $(ONLY)

# The oldest torch takes 7 GB, so this environment borrows what it can from the one that has it.
.venv-lowest/installed: .venv-xla/installed constraints-lowest.txt
	$(PYTHON) -m venv --clear .venv-lowest
	realpath .venv-xla/lib/*/site-packages >$$(echo .venv-lowest/lib/*/site-packages)/xla.pth
	.venv-lowest/bin/pip install -c constraints-lowest.txt -e '.[test]'
	.ci/unpack-data .venv-lowest
	touch $@

# A GPU machine often has its own torch, and no network. So the next two install only if their Python lacks a library.
define with_any_python
	@python=$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)); \
	$$python -c 'import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, "$(1)".split())))' || \
	{ $(MAKE) -s .venv/installed-slow || exit; python=$(BIN)/python; }; $(2)
endef

NEEDS_GPU := import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} finds no usable GPU.")

test-gpu:
	$(call with_any_python,torch pytest,$$python -c '$(NEEDS_GPU)' && $$python -m pytest -m gpu -rs $(ONLY))

bench:
	$(call with_any_python,torch ray mlflow,$$python -m benchmarks $(PARTS) $(if $(PUBLISHED),--published '$(PUBLISHED)'))

soak: .venv/installed-dev
	$(BIN)/python -m benchmarks.soak

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
