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

# Fails, with the advice that follows it, under a Python that is too old. Python 2 can read it.
RECENT = -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"nnkit needs Python 3.11 or later, and %s is %s. %s" % (sys.executable, sys.version.split()[0], sys.argv[1]))'
PIP = -m pip install --disable-pip-version-check

$(RUN):
	@$(PYTHON) $(RECENT) "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"
	@test ! -e $(VENV) || rmdir $(VENV) 2>/dev/null || \
		{ echo "$(VENV) has no working Python. Remove it, and run make again." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

# An environment that uv has made has no pip.
$(VENV)/.extra-%: pyproject.toml | $(RUN)
	@$(RUN) $(RECENT) "Remove $(VENV), and run make again with a newer PYTHON."
	@if $(RUN) -m pip --version >/dev/null 2>&1; then install="$(RUN) $(PIP)"; \
	elif command -v uv >/dev/null; then install="uv pip install --python $(RUN)"; \
	else $(RUN) -m ensurepip >/dev/null && install="$(RUN) $(PIP)"; fi && \
	echo "$$install --editable '.[$*]'" && $$install --quiet --editable ".[$*]"
	touch $@
