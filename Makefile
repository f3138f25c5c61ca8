# `make env ENV=old ARGS="--tensorflow 2.9"` passes options on.
ENV = myenv
ARGS =

# No leading dot: under Documents, macOS hides such a folder's .pth files from Python.
VENV = build/venv
BIN = $(VENV)/bin
LOWEST = build/lowest
NEWEST = build/newest
# A version, which uv fetches if need be, or a path.
NEWEST_PYTHON = 3.15
# Some quick tests wait for a timeout, so a third worker keeps two cores busy.
QUICK = -n 3 --dist worksteal -m "not slow" --timeout 300

# Or each of pytest's workers would compile every test again, on every run.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env test quick lowest newest lint locks audit audit-links audit-installs audit-twins audit-emulated audit-clashes drift docs benchmark

# build/bin holds the command alone, so that putting it on PATH hides no environment's python.
env: $(VENV)/tool
	@mkdir -p build/bin && ln -sf ../venv/bin/tfmetal-setup build/bin/
	@$(BIN)/tfmetal-setup create $(ARGS) -- "$(ENV)"; status=$$?; \
	command -v tfmetal-setup >/dev/null || \
	    echo 'For the tfmetal-setup command: export PATH="$$PWD/build/bin:$$PATH"' >&2; \
	exit $$status

# A file's tests share their runs of TensorFlow, so they stay in one worker.
test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

quick: lint
	$(BIN)/pytest $(QUICK) $(ARGS)

# The quick tests again, on the oldest release of each dependency that pyproject.toml admits.
lowest: $(VENV)/dev
	@sh scripts/bootstrap.sh $(LOWEST) --editable . --resolution lowest-direct --upgrade
	@sh scripts/bootstrap.sh $(LOWEST) --group test
	$(LOWEST)/bin/pytest $(QUICK) $(ARGS)
	@sh scripts/bootstrap.sh $(LOWEST) click==8.3.1 # it inverts some flags
	$(LOWEST)/bin/pytest tests/cli $(ARGS)

# And on the newest Python, in an environment where every process takes this machine for a Mac.
# So uv must fetch no Python for the tests: it would be a Mac's.
newest:
	@BOOTSTRAP_PYTHON="$(NEWEST_PYTHON)" sh scripts/bootstrap.sh $(NEWEST) --editable . --group test --upgrade
	@$(NEWEST)/bin/python tests/pose_as_mac.py
	UV_PYTHON_DOWNLOADS=never $(NEWEST)/bin/pytest $(QUICK) $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

locks: $(VENV)/dev
	$(BIN)/python scripts/locks.py $(ARGS)

audit: $(VENV)/dev
	$(BIN)/python scripts/audit.py $(ARGS)

audit-links audit-installs audit-twins audit-emulated: audit-%: $(VENV)/dev
	$(BIN)/python scripts/audit.py --only $* $(ARGS)

audit-clashes: $(VENV)/dev
	$(BIN)/python scripts/clashes.py $(ARGS)

drift: $(VENV)/dev
	$(BIN)/python scripts/releases.py $(ARGS)

docs: $(VENV)/dev
	PYTHONPATH=scripts $(BIN)/python -m pages.guard
	PYTHONPATH=scripts $(BIN)/python -m pages.compatibility
	PYTHONPATH=scripts $(BIN)/python -m pages.troubleshooting

benchmark: $(VENV)/dev
	$(BIN)/python scripts/benchmark.py $(ARGS)

$(VENV)/tool: pyproject.toml
	@sh scripts/bootstrap.sh $(VENV) --editable .
	@touch $@

$(VENV)/dev: $(VENV)/tool
	@sh scripts/bootstrap.sh $(VENV) --group dev
	@touch $@
