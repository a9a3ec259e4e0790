# Needs only Python 3.11 or newer and make: each target makes the virtual environment that it uses.

PYTHON ?= python3
PYTEST_ARGS ?=
BENCH_ARGS ?=
SIMULATE_ARGS ?=
CHAOS_ARGS ?=

WITH_SERVERS := $(PYTHON) scripts/servers.py --
PINS := pyproject.toml requirements/constraints.txt

# A developer's own settings must not point the demo or the tests at real servers.
unexport DURABBIT_APP DURABBIT_BROKER DURABBIT_STORE DURABBIT_TEST_BROKER DURABBIT_TEST_STORE

# $(call activate,VENV) goes before a command, so that its subprocesses find the same programs.
activate = PATH="$(CURDIR)/$(1)/bin:$$PATH"

# $(call install,PIP_ARGUMENTS) makes the environment whose stamp file is the target.
define install
$(PYTHON) -m venv --clear $(@D)
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -c requirements/constraints.txt $(1)
@touch $@
endef

.PHONY: help demo demo-rabbitmq lint test test-other-pythons test-runtime bench chaos simulate
.NOTPARALLEL:

help:
	@echo "make demo           a workflow survives its worker and is cancelled; needs no server"
	@echo "make demo-rabbitmq  the same on a private RabbitMQ and PostgreSQL"
	@echo "make lint           ruff, mypy and import-linter"
	@echo "make test           lint, then every test, on private servers (PYTEST_ARGS=...)"
	@echo "make simulate       100,000 seeds of simulated faults, on all cores (SIMULATE_ARGS=...)"
	@echo "make chaos          10,000 runs on servers that are killed, a cluster, a failover (CHAOS_ARGS=...)"
	@echo "make bench          durabbit beside its peers, about half an hour (BENCH_ARGS=...)"

demo: .venv-demo/.installed
	$(call activate,.venv-demo) python examples/demo.py

demo-rabbitmq: .venv-demo/.installed
	$(call activate,.venv-demo) $(WITH_SERVERS) \
		sh -c 'DURABBIT_STORE="$$PG_URL" DURABBIT_BROKER="$$AMQP_URL" exec python examples/demo.py'

lint: .venv-test/.installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# The tests start hundreds of processes, each of which would compile the source if it may not keep bytecode.
test: .venv-test/.installed
	@$(MAKE) --no-print-directory -j 2 lint test-other-pythons
	.venv-test/bin/python -m compileall -q src adapters
	$(call activate,.venv-test) $(WITH_SERVERS) pytest -n 4 $(PYTEST_ARGS)

# The runtime leans on asyncio's internals, which change between Python versions.
test-other-pythons: .venv-test/.installed
	@.venv-test/bin/python scripts/other_pythons.py > .venv-test/other-pythons
	@while read -r version python; do \
		$(MAKE) --no-print-directory test-runtime PYTHON="'$$python'" VERSION=$$version < /dev/null || exit; \
	done < .venv-test/other-pythons

test-runtime: .venv-test-$(VERSION)/.installed
	$(call activate,.venv-test-$(VERSION)) pytest tests/unit

simulate: .venv-test/.installed
	$(WITH_SERVERS) .venv-test/bin/python -m tests.simulation $(SIMULATE_ARGS)

chaos: .venv-test/.installed
	.venv-test/bin/python -m tests.chaos $(CHAOS_ARGS)
	$(call activate,.venv-test) DURABBIT_TEST_FULL_SIZE=1 $(WITH_SERVERS) pytest -n 3 tests/integration/faults

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(BENCH_ARGS)

.venv-demo/.installed: $(PINS)
	$(call install,--no-compile -e .)

.venv-test/.installed: $(PINS) requirements/test.txt requirements/runtime-tests.txt
	$(call install,-e '.[all]' -r requirements/test.txt)

.venv-test-$(VERSION)/.installed: $(PINS) requirements/runtime-tests.txt
	$(call install,--no-compile -e . -r requirements/runtime-tests.txt)

.venv-bench/.installed: $(PINS) requirements/bench.txt
	$(call install,-e '.[all]' -r requirements/bench.txt)
