# Each target installs what it needs first. ARGS goes to the command: make run ARGS="--port 9000"
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
LOCK := $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
	--no-annotate --custom-compile-command "make lock"

.PHONY: run try test bench lock

run: .venv/run.installed
	@$(BIN)/authsrv demo $(ARGS)

try: .venv/run.installed
	@$(BIN)/authsrv demo --try $(ARGS)

test: .venv/dev.installed
	@scripts/install-programs node postgresql pgbouncer nginx chromium tests/package.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 $(ARGS)

bench: .venv/dev.installed
	@scripts/install-programs node postgresql wrk tests/package.json $(wildcard bench/package.json)
	$(BIN)/python -m bench $(ARGS)

# Keeps the pinned versions that still fit pyproject.toml; ARGS=--upgrade moves them all.
lock: | $(BIN)/uv
	$(LOCK) --all-extras --group dev --output-file requirements/dev.txt $(ARGS)
	$(LOCK) --extra mcp --constraints requirements/dev.txt --output-file requirements/run.txt

# uv is several times quicker, but only pip knows of a mirror that is named in pip's settings.
.venv/%.installed: requirements/%.txt pyproject.toml | $(BIN)/uv
	@echo "Installing $< into .venv"
	@$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --no-deps -r $< -e . || \
		$(PIP) --no-deps -r $< -e .
	@touch $@

$(BIN)/uv: | $(BIN)/pip
	@$(PIP) uv==0.14.0

# Prefers the versions of Python for which every locked package has a wheel.
$(BIN)/pip:
	@for python in $(or $(PYTHON),python3.13 python3.12 python3.11 python3); do \
		if $$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
			exec $$python -m venv .venv; \
		fi; \
	done; \
	echo "authsrv needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2; exit 1
