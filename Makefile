PYTHON ?= python3
PYTHON_312 ?= python3.12
BIN := .venv/bin
DEMO := .venvs/demo/bin
UV := .venvs/uv/bin/uv
SIDE_ENVIRONMENTS := onnxruntime-1.15 tflite-runtime-2.14 tensorflow-2.15 tianshou-0.5 tianshou-1.2 transformers-4
RELEASES := d3rlpy-2.8.1 gym-0.26.2 rsl_rl_lib-2.3.3 rsl_rl_lib-3.3.0 rsl_rl_lib-4.0.1 rsl_rl_lib-6.1.0 skrl-1.4.3 skrl-2.1.1 rl_games-1.6.5 tensorflow_serving_api-2.21.0 onnxruntime_openvino-1.24.1 opencv_python_headless-4.14.0.94
ENGINES := openvino-2026.5.1 tract-0.23.9 MNN-3.6.1 opencv_python_headless-5.1.0.95 opencv_python_headless-4.14.0.94
OTHER_ENGINES := .venv/.installed $(addprefix .releases/,$(ENGINES)) $(addprefix .venvs/,tflite-runtime-2.14 litert-1.0.1 litert-1.4.0)
JAVASCRIPT := deno@2.9.6 bun@1.5.0 esbuild@0.28.2 vite@8.4.6 webpack@5.114.5 webpack-cli@7.3.4
PYTEST := -m pytest -n auto --maxprocesses 4 --dist loadgroup --durations 15

# The tests start hundreds of interpreters, and each environment compiles only what it imports.
unexport PYTHONDONTWRITEBYTECODE

# uv reads none of pip's settings, so it is told where pip would look.
pip_setting = $(or $(PIP_$(1)),$(shell python3 -m pip config get global.$(2) 2>/dev/null))
INDEX := $(call pip_setting,INDEX_URL,index-url)
INSTALL := $(UV) pip install --quiet $(addprefix --find-links ,$(call pip_setting,FIND_LINKS,find-links)) $(addprefix --default-index ,$(INDEX))

.PHONY: test test-all demo lint test-old-tianshou test-lerobot test-engines test-consumers docs reference side-environments check-installs

test: .venv/.installed
	$(BIN)/python $(PYTEST) -m "not slow and not consumers"

test-all: test
	$(BIN)/python $(PYTEST) -m "slow and not consumers"

demo: .venvs/demo
	$(DEMO)/policyport export examples/pendulum/policy.py:make_policy -o out/pendulum \
		--weights examples/pendulum/policy.pth --env Pendulum-v1 \
		--to tflite$(if $(shell command -v cc gcc clang),$(COMMA)c)

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venvs/docs
	rm -rf build/manual && mkdir -p build/manual
	tar -c --exclude __pycache__ *.md docs examples $(LINKED_FILES) | tar -x -C build/manual
	.venvs/docs/bin/mkdocs build

reference: .venv/.installed
	$(BIN)/python docs/write_reference.py

test-old-tianshou: .venvs/tianshou-0.5 .venvs/tianshou-1.2
	POLICYPORT_TEST_TARGETS=onnx .venvs/tianshou-0.5/bin/python $(PYTEST) $(TIANSHOU_TESTS)
	POLICYPORT_TEST_TARGETS=onnx .venvs/tianshou-1.2/bin/python $(PYTEST) $(TIANSHOU_TESTS)

test-lerobot: .venvs/lerobot
	.venvs/lerobot/bin/python $(PYTEST) tests/sources/lerobot

# The consumers that are quick to install and to run.
test-engines: $(OTHER_ENGINES)
	$(BIN)/python -m pytest tests/consumers/test_onnx_engines.py tests/consumers/test_old_litert.py

test-consumers: $(OTHER_ENGINES) .releases/javascript .releases/debian .venvs/platformio
	$(BIN)/python $(PYTEST) tests/consumers

check-installs: | $(UV)
	INSTALL='$(abspath $(UV)) $(wordlist 2,99,$(INSTALL))' .ci/check-installs

# Old engines and frameworks. Tests that need one skip without it.
side-environments: $(addprefix .venvs/,$(SIDE_ENVIRONMENTS)) $(addprefix .releases/,$(RELEASES))

COMMA := ,
LINKED_FILES := src/policyport/runtime/c/pool.c tests/consumers/onnx_engines.py
TIANSHOU_TESTS := tests/test_parity.py tests/test_corpus.py tests/sources/test_tianshou.py -k tianshou

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/python -m pip install --quiet --constraint requirements/dev.txt uv

.venv/.installed: requirements/dev.txt pyproject.toml | $(UV)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --python .venv -r requirements/dev.txt -e .
	touch $@

.venvs/lerobot: private override PYTHON = $(PYTHON_312)

# Environments share their files through uv's cache. A half-made one is removed, so that the next run starts it again.
.venvs/%: requirements/%.txt | $(UV)
	$(PYTHON) -m venv --clear --without-pip $@
	$(INSTALL) --python $@ -r $< || { rm -rf $@; exit 1; }
	touch $@

# One package by itself, which a test puts on its path. So several releases share the PyTorch of .venv.
.releases/%: | .venv/.installed
	$(INSTALL) --python .venv --no-deps --target $@ $(subst -,==,$*) || { rm -rf $@; exit 1; }

.releases/javascript:
	npm install --silent --prefix $@ $(JAVASCRIPT) || { rm -rf $@; exit 1; }

.releases/debian:
	tests/consumers/install-system $@
