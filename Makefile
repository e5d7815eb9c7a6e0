PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python

.PHONY: demo test lint docs bench
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-demo
	$(RUN) -m nnkit.demo

test: $(VENV)/.extra-test
	$(RUN) -m pytest -q -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.extra-docs
	$(VENV)/bin/mkdocs build --strict

bench: $(VENV)/.extra-bench
	$(RUN) -m benchmarks.steps $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
