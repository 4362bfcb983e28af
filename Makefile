PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test docs test-versions test-oldest test-newest

demo: .venv/installed
	$(BIN)/pathkernel demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build
	$(BIN)/python $(PYTEST)

docs: .venv/installed
	$(BIN)/mkdocs serve

# The tests on the oldest and on the newest versions that pyproject.toml allows.
test-versions: test-oldest test-newest

test-oldest: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --editable '.[test]'
	.venv-oldest/bin/python $(PYTEST)

test-newest: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --editable '.[dev]'
	.venv-newest/bin/python $(PYTEST)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
