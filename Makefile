# Needs only Python 3.11 or newer and make: each target makes the virtual environment that it uses.

PYTHON ?= python3
PYTEST_ARGS ?=
BENCH_ARGS ?=
SIMULATE_ARGS ?=
CHAOS_ARGS ?=

WITH_SERVERS := $(PYTHON) scripts/servers.py --
PINS := pyproject.toml requirements/constraints.txt
PINNED := -c requirements/constraints.txt
THIS_PYTHON = "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
OPTIMIZED_PYTHON = "$$($(PYTHON) -m scripts.other_pythons --optimized)"
PYTHONS := 3.14 3.13 3.12 3.11
NEWEST_PYTHON := $(firstword $(PYTHONS))

# A quick part of the tests, which uses every dependency.
QUICK := @tests/quick.txt
OF_THE_RUNTIME := tests/unit/runtime tests/unit/redirects tests/unit/test_cpython.py tests/unit/test_cancellation.py
# An optimized Python may have a newer SQLite than the system's, and lack CPython's own tests.
OF_THE_SYSTEM := tests/adapters/test_contracts.py::TestSQLite tests/adapters/test_sqlite_file.py \
	tests/unit/runtime/test_cpython_suites.py

# A developer's own settings must not point the demo or the tests at real servers.
unexport DURABBIT_APP DURABBIT_BROKER DURABBIT_STORE DURABBIT_TEST_BROKER DURABBIT_TEST_STORE
# That also hides the private servers from the tests of a sub-make, so this names them again.
ON_SERVERS := DURABBIT_TEST_STORE="$$PG_URL" DURABBIT_TEST_BROKER="$$AMQP_URL" PYTHONDONTWRITEBYTECODE=

# uv then trusts the same certificates as the rest of the machine, which a company's proxy needs.
export UV_SYSTEM_CERTS ?= true

# $(call activate,VENV) goes before a command, so that its subprocesses find the same programs.
activate = PATH="$(CURDIR)/$(1)/bin:$$PATH"

# $(call install,PYTHON,ARGUMENTS) makes the environment whose stamp file is the target.
define install
.venv-uv/bin/uv venv --quiet --clear --python $(1) $(@D)
.venv-uv/bin/uv pip install --quiet --python $(@D) $(2)
@touch $@
endef

# The same with pip, which is slower but needs no other download.
define install_with_pip
$(PYTHON) -m venv --clear $(@D)
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PINNED) $(1)
@touch $@
endef

.PHONY: help demo demo-rabbitmq lint bytecode test bench chaos simulate
.PHONY: test-others test-other-pythons test-lowest $(PYTHONS:%=test-python-%)

help:
	@echo "make demo           a workflow survives its worker and is cancelled; needs no server"
	@echo "make demo-rabbitmq  the same on a private RabbitMQ and PostgreSQL"
	@echo "make lint           ruff, mypy and import-linter"
	@echo "make test           lint, then every test, on private servers (PYTEST_ARGS=...)"
	@echo "make simulate       100,000 seeds of simulated faults, on all cores (SIMULATE_ARGS=...)"
	@echo "make chaos          10,000 runs on servers that are killed, a cluster, a failover (CHAOS_ARGS=...)"
	@echo "make bench          durabbit beside its peers, about twenty minutes (BENCH_ARGS=...)"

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

test: .venv-uv/.installed
	@$(MAKE) --no-print-directory -j 2 test-others bytecode lint
	$(call activate,.venv-test) $(WITH_SERVERS) pytest -n 5 --dist worksteal $(PYTEST_ARGS)

# The tests start hundreds of processes, each of which would compile what it imports if it may not keep
# bytecode. pytest has bytecode of its own, which it writes as it collects.
bytecode: .venv-test/.installed
	PYTHONDONTWRITEBYTECODE= .venv-test/bin/pytest --collect-only -qq > .venv-test/collected \
		|| { cat .venv-test/collected; exit 1; }
	.venv-test/bin/python -m compileall -q src adapters tests examples scripts benchmarks

test-others: .venv-uv/.installed
	@$(WITH_SERVERS) $(MAKE) --no-print-directory -j 4 test-lowest $(PYTHONS:%=test-python-%)

test-other-pythons: .venv-uv/.installed
	@$(WITH_SERVERS) $(MAKE) --no-print-directory $(PYTHONS:%=test-python-%)

test-lowest: .venv-lowest/.installed
	$(call activate,.venv-lowest) $(ON_SERVERS) pytest -q -p no:cacheprovider \
		$(QUICK) tests/unit/definitions/test_stored_policies.py tests/unit/history tests/unit/test_ticks.py \
		tests/unit/connection/test_encryption.py $(OF_THE_SYSTEM)

# The runtime leans on asyncio's internals, which change between Python versions.
$(PYTHONS:%=test-python-%): test-python-%: .venv-uv/.installed
	@python="$$($(PYTHON) -m scripts.other_pythons $*)" && if [ -n "$$python" ]; then \
		$(MAKE) --no-print-directory .venv-test-$*/.installed OTHER_PYTHON="$$python" && \
		echo "Testing on Python $*" && \
		$(call activate,.venv-test-$*) $(ON_SERVERS) pytest -q -p no:cacheprovider \
			$(if $(filter $(NEWEST_PYTHON),$*),tests/unit $(QUICK),$(OF_THE_RUNTIME)); \
	fi

simulate: .venv-test/.installed
	$(WITH_SERVERS) .venv-test/bin/python -m tests.simulation $(SIMULATE_ARGS)

chaos: .venv-test/.installed
	.venv-test/bin/python -m tests.chaos $(CHAOS_ARGS)
	$(call activate,.venv-test) DURABBIT_TEST_FULL_SIZE=1 $(WITH_SERVERS) pytest -n 3 tests/integration/faults

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(BENCH_ARGS)

.venv-demo/.installed: $(PINS)
	$(call install_with_pip,--no-compile -e .)

.venv-uv/.installed: requirements/constraints.txt
	$(call install_with_pip,uv)

.venv-test/.installed: $(PINS) requirements/test.txt requirements/runtime-tests.txt | .venv-uv/.installed
	$(call install,$(OPTIMIZED_PYTHON),$(PINNED) --compile-bytecode -e '.[all]' -r requirements/test.txt)

.venv-test-%/.installed: $(PINS) requirements/runtime-tests.txt requirements/quick-tests.txt | .venv-uv/.installed
	$(call install,"$(OTHER_PYTHON)",$(PINNED) $(if $(filter $(NEWEST_PYTHON),$*), \
		-e '.[all]' -r requirements/quick-tests.txt, -e . -r requirements/runtime-tests.txt))

# On the oldest Python, since some of these versions have no wheels for a later one.
.venv-lowest/.installed: pyproject.toml requirements/lowest.txt requirements/quick-tests.txt | .venv-uv/.installed
	$(call install,"$$($(PYTHON) -m scripts.other_pythons $(lastword $(PYTHONS)) --or-this)", \
		-c requirements/lowest.txt -e '.[all]' -r requirements/quick-tests.txt)

.venv-bench/.installed: $(PINS) requirements/bench.txt | .venv-uv/.installed
	$(call install,$(THIS_PYTHON),$(PINNED) --compile-bytecode -e '.[all]' -r requirements/bench.txt)
