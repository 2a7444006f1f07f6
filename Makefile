PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CLIENT := vscode-client
VSIX := dist/gradsight.vsix

# For a machine without Node.js: `make editors` brings one.
export PATH := $(PATH):$(CURDIR)/.editors/bin

.PHONY: always bench demo docs editors freeze lint-client screenshot test test-editors test-thorough vsix wheel
.DELETE_ON_ERROR:

# The demo programs are wrong on purpose, so findings (exit status 1) are the expected outcome.
demo: $(VENV)/.installed
	$(BIN)/gradsight check fixtures/demo || [ $$? -eq 1 ]

docs: $(VENV)/.installed
	$(BIN)/python server/tools/write_rule_pages.py

# The tests start gradsight hundreds of times, and with PYTHONDONTWRITEBYTECODE each start would compile it.
test: $(VENV)/.installed-dev lint-client
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python server/tools/lint_source_text.py
	$(BIN)/python -m compileall -q server/gradsight
	$(BIN)/pytest -n 2 -m "not thorough" --ignore tests/editors --ignore tests/real_libraries
	$(MAKE) test-editors

# What `make test` only samples: every case under every transformation, and the rest in full.
# It also compares the models of other libraries with the real ones.
test-thorough: $(VENV)/.installed-libraries $(VENV)/.installed-release
	GRADSIGHT_TEST_THOROUGH=1 $(BIN)/pytest -o faulthandler_timeout=3600 -n 2 --ignore tests/editors
	$(BIN)/pytest -o faulthandler_timeout=3600 tests/editors

freeze: $(VENV)/.installed
	$(BIN)/python tests/case_programs.py

# One at a time: an editor, its browser and a probe keep two cores busy.
test-editors: $(VENV)/.installed-dev
	$(BIN)/pytest -rsfE -m "not thorough" tests/editors

lint-client:
	@if command -v npm >/dev/null || [ "$$CI" = true ]; then \
		$(MAKE) --silent $(CLIENT)/node_modules/.installed && cd $(CLIENT) && npm run check; \
	else echo "Skipped the extension's lint: it needs Node.js 20 or newer, which 'make editors' installs."; fi

editors:
	@command -v micromamba >/dev/null || { echo "This needs micromamba on PATH." >&2; exit 2; }
	rm -rf .editors
	micromamba create --yes --quiet --prefix "$(CURDIR)/.editors" --override-channels --channel conda-forge \
		'nvim>=0.11' 'code-server=4.114'
	touch .editors/.installed

screenshot: $(VENV)/.installed-dev
	$(BIN)/pytest tests/editors/screenshot.py

bench: $(VENV)/.installed-bench
	$(BIN)/python server/tools/bench.py $(if $(CLONES),--clones "$(CLONES)")
	$(BIN)/python server/tools/bench_probe.py

# The wheel is built from the sdist, which shows that the sdist is complete.
wheel: $(VENV)/.installed-release
	rm -f dist/gradsight-*
	$(BIN)/python -m build --quiet
	$(BIN)/twine check --strict dist/gradsight-*

vsix: $(VSIX)

# Folders are listed too, so that a deleted file counts as a change.
PACKAGED := $(shell find server/gradsight server/tools $(CLIENT)/src $(CLIENT)/media -name __pycache__ -prune -o -print)
PACKAGED += $(CLIENT)/README.md $(wildcard docs/*.png LICENSE*)

$(VSIX): $(PACKAGED) $(CLIENT)/bundled/.installed $(CLIENT)/dist/licences.json $(CLIENT)/dist/url $(VENV)/.installed-vsix
	cd $(CLIENT) && npm run --silent build
	$(BIN)/python -B server/tools/stage_extension.py
	mkdir -p $(@D)
	cd $(CLIENT) && npm run --silent package -- --out "$(abspath $@)" </dev/null

$(CLIENT)/dist/licences.json: $(CLIENT)/node_modules/.installed
	cd $(CLIENT) && npm run --silent licences

# Written only when the address changes, so that only then the extension is built again.
$(CLIENT)/dist/url: always
	@mkdir -p $(@D)
	@echo "$$GRADSIGHT_REPOSITORY_URL" | cmp -s - $@ || echo "$$GRADSIGHT_REPOSITORY_URL" >$@

# jedi's third-party stubs are 4,800 files that the server does not need, and slow vsce to minutes.
# PyYAML has no wheel for any platform, but works without its compiled part.
$(CLIENT)/bundled/.installed: $(CLIENT)/requirements.txt | $(VENV)/pyvenv.cfg
	rm -rf $(@D)
	$(PIP) --target $(@D) --requirement $< --no-deps --no-compile \
		--only-binary=:all: --implementation py --platform any --python-version 3.10
	$(PIP) --target $(@D) --no-deps --no-compile pyyaml==6.0.5
	cd $(@D) && rm -rf bin jedi/third_party/typeshed/stubs jedi/third_party/django-stubs _yaml yaml/_yaml.*
	touch $@

$(CLIENT)/node_modules/.installed: $(CLIENT)/package.json $(CLIENT)/package-lock.json
	@command -v npm >/dev/null || { echo "The extension needs Node.js 20 or newer, with npm." >&2; exit 2; }
	cd $(CLIENT) && npm ci --no-audit --no-fund
	touch $@

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "gradsight needs Python 3.10 or newer; name one with PYTHON=..." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 2; }

# The installs are editable, so only a change to pyproject.toml calls for a new one.
$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-libraries: $(VENV)/.installed-dev
	$(PIP) --editable '.[dev,libraries]'
	touch $@

$(VENV)/.installed-release: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) --editable '.[release]'
	touch $@

$(VENV)/.installed-vsix: | $(VENV)/pyvenv.cfg
	$(PIP) pip-licenses-lib==1.2.2
	touch $@

$(VENV)/.installed-bench: $(VENV)/.installed-dev
	$(PIP) --editable '.[dev,bench]'
	touch $@
