# make setup | run | test | lab | study | pack | export | docs. Each builds .venv first if it has to.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
READY := .venv/installed

# `make study PUBLISH=true` adds to results/ and figures/ in place of runs/.
PUBLISH ?= false

.PHONY: setup run test test-colab test-oldest lint exported lab study pack export docs

setup: $(READY)

# A Python with no ensurepip, such as Colab's, lends its own pip.
# torch goes first and alone, so that a CPU build is not passed over for a CUDA one.
$(READY): constraints.txt settings.ini setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv >/dev/null 2>&1 \
	|| { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; }
	$(BIN)/pip install --quiet --disable-pip-version-check "$$(grep ^torch== constraints.txt)"
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

run: $(READY)
	$(BIN)/papermill nbs/exp_facts.ipynb -p facts 100

# One thread each: the tests' tensors are tiny, and the notebooks run side by side.
test: export OMP_NUM_THREADS = 1
test: lint exported
	if $(BIN)/python -c "import importlib.util as u; exit(not u.find_spec('en_core_web_sm'))"; then $(BIN)/nbdev_test; \
	else $(BIN)/python tests/notebooks_without_spacy.py; fi
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

# What users do first, with other versions of the libraries: Colab's, or the lower bounds in settings.ini.
FIRST_STEPS ?= $(patsubst %,tests/test_%.py,wheel tutorial ask facts questions pretrained devices)
test-colab: PINS = cat tests/colab.txt
test-oldest: PINS = grep -o '[a-z_-]*>=[0-9.]*' settings.ini | sed 's/>/=/'
test-colab test-oldest:
	venv=$$(mktemp -d) && trap 'rm -rf "$$venv"' EXIT && $(PYTHON) -m venv "$$venv" && $(PINS) >"$$venv/pins" \
	&& "$$venv/bin/pip" install --quiet -r "$$venv/pins" -e . pytest hypothesis "setuptools>=70.1" \
	&& OMP_NUM_THREADS=1 "$$venv/bin/pytest" $(FIRST_STEPS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Clean and export a copy, so that the check changes nothing and needs no git.
exported: $(READY)
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R nbs knreader settings.ini "$$copy" \
	&& find "$$copy/knreader" -name '*.py' ! -name __init__.py -delete \
	&& (cd "$$copy" && nbdev_clean && nbdev_export) \
	&& diff -rq -x __pycache__ -x .ipynb_checkpoints knreader "$$copy/knreader" && diff -rq nbs "$$copy/nbs" \
	|| { echo "The package or the notebooks are out of date: run make export"; exit 1; }

export: $(READY)
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

lab: $(READY)
	$(BIN)/jupyter lab nbs/index.ipynb --ServerApp.root_dir=.

study: $(READY)
	commands=$$($(BIN)/python -c "from knreader.study.experiment import all_experiments as every; \
	print(*(one.command + ' -p publish $(PUBLISH) </dev/null' for one in every().values()), sep=';')") && sh -exc "$$commands"

pack: $(READY)
	$(BIN)/knreader pack

# The pages keep their places, so that the links between them hold.
docs: $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt myst-nb furo
	rm -rf _proc _docs && mkdir _proc
	tar cf - knreader/weights/*.md knreader/kernels/*.cpp knreader/plans knreader/templates tests/rehearsal.py | tar xf - -C _proc
	cp -R nbs docs figures results README.md CHANGELOG.md LICENSE CITATION.cff _proc && mv _proc/docs/site/* _proc
	$(BIN)/sphinx-build --quiet _proc _docs && rm -rf _proc jupyter_execute
	@echo "Open _docs/index.html"
