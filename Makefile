# Without PYTHON=..., every target first creates its environment in .conda/.
ifndef PYTHON
PYTHON := .conda/bin/python
ENV := .conda/.d2trace-ready
export PATH := $(CURDIR)/.conda/bin:$(PATH)
endif

.PHONY: demo test test-all test-versions lint env

demo: $(ENV)
	$(PYTHON) -m d2trace trace --config demo --sample-image d2trace/demo/shapes.png --output out/demo
	$(PYTHON) -m d2trace predict out/demo d2trace/demo/shapes.png --draw out/pictures --json out/found.jsonl

# Many tests start a process, which would compile the source again under PYTHONDONTWRITEBYTECODE.
test: $(ENV)
	$(PYTHON) -m compileall -q d2trace
	$(PYTHON) -m pytest -n 2 --dist worksteal

test-all: test
	$(if $(ENV),$(PYTHON) -m pip install --quiet --editable ".[test-all]")
	$(PYTHON) -m pytest -n 2 --dist worksteal -m slow
	$(PYTHON) tools/test_machines.py

test-versions: $(ENV)
	$(PYTHON) tools/test_versions.py

# import-linter has no `python -m` form.
lint: $(ENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as run; run()"

env: $(ENV)

.conda/.d2trace-ready: environment.yml setup.py
	python3 tools/create_env.py .conda
	$(PYTHON) -m pip install --quiet --editable ".[test,lint]"
	$(PYTHON) -m pip install --quiet --no-deps lvis  # its OpenCV would replace the headless one
	touch $@
