MODEL = HuggingFaceTB/SmolLM2-360M-Instruct
ARGS =
# The first Python that is new enough.
PYTHON = $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
TORCH = $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)

BIN = .venv/bin
INSTALLED = .venv/installed
RDMA = .venv/installed-rdma

.PHONY: install up test test-all chaos test-rdma test-compose lint

install: $(INSTALLED)

up: install
	exec $(BIN)/baton up "$(MODEL)" $(ARGS)

test: install
	$(BIN)/pytest -m "not slow" -n 3 --dist loadfile $(ARGS)

test-all: $(RDMA)
	$(BIN)/pytest $(ARGS)

SEED = 0
FAMILY =
# With TWO_HOSTS="--tensor-parallel-size 4", each worker gets those flags and spans two hosts.
TWO_HOSTS =
chaos: install
	SEED=$(SEED) FAMILY="$(FAMILY)" ROUNDS=$(ROUNDS) TWO_HOSTS="$(TWO_HOSTS)" \
		$(if $(TWO_HOSTS),unshare --map-root-user --net) \
		$(BIN)/pytest -s tests/services/router/test_faults.py::test_long_chaos $(ARGS)

test-rdma: $(RDMA)
	$(BIN)/python tests/kv_transfer/rdma_guest.py $(BIN)/pytest -sv --timeout 900 \
		-p no:cacheprovider -p no:hypothesispytest tests/kv_transfer/rdma_check.py $(ARGS)

# With ENGINE= it uses this host's Docker engine and the usual base images.
ENGINE = tests/deploy/private_docker.sh
test-compose: install
	$(ENGINE) $(BIN)/pytest -s tests/deploy/compose_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p baton

$(BIN)/pip:
	$(or $(PYTHON),$(error Baton needs Python 3.11 or newer; name one with PYTHON=)) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	sh deploy/install.sh $(TORCH) $(BIN)/python --editable ".[dev]"
	touch $@

$(RDMA): $(INSTALLED)
	sh deploy/install.sh $(TORCH) $(BIN)/python --editable ".[dev,rdma]"
	touch $@
