PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ADOPTION := $(patsubst %,tests/lab/test_%.py,adoption cri domains)
# These start agent after agent, to kill them or to take their homes away, or wait for rollouts.
SLOW := $(patsubst %,tests/live/test_%.py,adoption changing crashes disk home inheritance output \
	stopping stress terminal)

.PHONY: run test test-lab lab-with-systemd lab-in-guests lab-here test-adoption test-cluster test-install lint bench clean bytecode

run: bytecode
	@$(BIN)/python examples/demo/demo.py

test: bytecode $(VENV)/has-test
	$(BIN)/pytest --ignore=tests/lab --ignore=tests/cluster --ignore=tests/install \
		$(addprefix --ignore=,$(SLOW)) --numprocesses=2 --dist=worksteal

test-lab: bytecode $(VENV)/has-test $(VENV)/has-lab
	bash tests/lab/install.sh
	$(BIN)/pytest $(SLOW) --numprocesses=3 --dist=worksteal
	$(MAKE) --jobs=3 --keep-going --output-sync lab-with-systemd lab-in-guests lab-here
	$(BIN)/pytest tests/lab -m idle_cpus

# A guest keeps one CPU busy, so the other tests run beside it, but for those that need idle CPUs.
lab-with-systemd:
	$(BIN)/pytest tests/lab -m guest_systemd $(addprefix --ignore=,$(ADOPTION))

lab-in-guests:
	$(BIN)/pytest tests/lab -m 'guest and not guest_systemd' $(addprefix --ignore=,$(ADOPTION))

lab-here:
	$(BIN)/pytest tests/lab -m 'not guest and not idle_cpus'

# Podman, containerd, libvirtd and `service install` in the guest. They would take CI too long.
test-adoption: bytecode $(VENV)/has-test $(VENV)/has-lab
	bash tests/lab/install.sh
	bash tests/lab/guest/runtime.sh fetch
	$(BIN)/pytest $(ADOPTION)

test-cluster: bytecode $(VENV)/has-test
	bash tests/lab/install.sh
	bash tests/lab/guest/runtime.sh fetch
	CONTAINERD_SUITE=forky bash tests/lab/guest/runtime.sh fetch
	$(BIN)/pytest tests/cluster

test-install: $(VENV)/has-test $(VENV)/has-install
	$(BIN)/pytest tests/install

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: bytecode
	$(BIN)/python -m benchmarks

# Or each command would compile the source anew wherever Python may not write its cache.
bytecode: $(VENV)/has-corelot
	-@$(BIN)/python -m compileall -qq src

clean:
	rm -rf $(VENV)

$(VENV)/has-corelot: pyproject.toml
	@echo "Installing corelot into $(VENV)"
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'corelot needs Python 3.11 or newer; name one: make PYTHON=python3.11'; exit 1; }
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/has-%: $(VENV)/has-corelot
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
