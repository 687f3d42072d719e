# Every target creates the virtual environment that it needs.
#
#   make build      compile the kernels in place
#   make test       run the tests; ARGS goes to pytest, as in ARGS="-m slow"
#   make test-all   install PyTorch and Numba too, and run the tests
#   make test-torch install PyTorch, and run only the tests and examples that need it
#   make demo       train on scikit-learn's digits, or with DATA=directory on Fashion-MNIST
#   make bench      compare with NumPy, PyTorch and JAX; ARGS goes to `python -m bench`
#   make bench-all  that, and then every other benchmark
#   make lint       check style, dependencies and types
#   make docs       build the documentation site into build/site
#   make sanitize   run the tests under AddressSanitizer and UBSan (Linux, GCC)
#   make wheel      build a wheel for this machine into dist/, and test it (Linux)
#   make check-NAME build and test for another platform; docs/platforms.md lists the names
#   make clean      remove the build outputs, but keep the environment

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PIP := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
SOURCES := $(shell find src -type f)

CHECKS := $(addprefix check-,x86 aarch64 clang oldest newest core windows cross workflow)

.PHONY: build test test-all test-torch demo bench bench-all lint docs sanitize wheel $(CHECKS) clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

build: $(VENV)/built

test: build $(VENV)/test.txt $(VENV)/test-onnx.txt
	"$(BIN)/python" -m pytest $(ARGS)

# The pinned PyTorch comes first, so that no other package's requirement chooses its version.
test-all: $(VENV)/test-torch.txt $(VENV)/test-numba.txt test

test-torch: build $(VENV)/test-torch.txt $(VENV)/test.txt $(VENV)/test-onnx.txt
	"$(BIN)/python" -m pytest $(wildcard tests/test_torch*.py) tests/test_docs.py \
		tests/test_import_order.py $(ARGS)

demo: build $(VENV)/demo.txt
	"$(BIN)/python" examples/train.py $(if $(DATA),"$(DATA)")

bench: build $(VENV)/test-torch.txt $(VENV)/bench.txt
	"$(BIN)/python" -m pip uninstall --quiet --yes openvino-telemetry
	"$(BIN)/python" -m bench --limits --chart $(ARGS)
	"$(BIN)/python" -m bench.overheads
	"$(BIN)/python" -m bench.contention
	"$(BIN)/python" -m bench.accuracy

MORE_BENCHMARKS = $(basename $(notdir $(shell grep -l run_benchmark bench/[a-z]*.py)))

bench-all: bench
	for name in $(MORE_BENCHMARKS); do "$(BIN)/python" -m bench.$$name || exit; done

# mypy checks fastnn.torch and fastnn.sklearn against the libraries themselves.
lint: $(VENV)/test-torch.txt $(VENV)/lint.txt
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@echo cython-lint
	@PATH="$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd %.pxi,$(SOURCES)) \
		$(wildcard bench/*.pyx fastnn/*.pxd tests/*/*.pyx)
	"$(BIN)/python" tools/check_dependencies.py
	"$(BIN)/mypy"

# The API reference imports the package to read its docstrings.
docs: build $(VENV)/test-torch.txt $(VENV)/docs.txt
	"$(BIN)/python" -m mkdocs build

SANITIZED := build/sanitize
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

# The copy preserves modification times, so a second run compiles only after a change.
# Python was not built with ASan, so that must be loaded first, and libstdc++ with it for SciPy's
# exceptions. Python's own leaks would hide ours, which tests/test_memory.py checks instead.
sanitize: $(VENV)/test.txt
	mkdir -p $(SANITIZED)
	rm -rf $(SANITIZED)/src $(SANITIZED)/tests
	tar -c --exclude='*.so' --exclude=__pycache__ \
		setup.py pyproject.toml README.md LICENSE licenses src fastnn docs examples tests tools \
		| tar -x -C $(SANITIZED)
	cd $(SANITIZED) && FASTNN_CFLAGS="-O2 -g1 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		"$(BIN)/python" setup.py --quiet build_ext --inplace
	cd $(SANITIZED) && PYTHONMALLOC=malloc UBSAN_OPTIONS=print_stacktrace=1 \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		"$(BIN)/python" -m pytest --capture=sys -m "not slow and not no_sanitizer" $(ARGS)

wheel $(CHECKS): $(VENV)/wheel.txt $(VENV)/test.txt
	PATH="$(BIN):$$PATH" tools/platforms.sh $(@:check-%=%) $(ARGS)

clean:
	rm -rf build dist *.egg-info fastnn/_native/*.so $(VENV)/built
	rm -rf .benchmarks .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find bench examples fastnn tests -name __pycache__ -prune -exec rm -rf {} +

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: setup.py pyproject.toml $(SOURCES) | $(VENV)/pyvenv.cfg
	@echo "Compiling the kernels."
	$(PIP) --editable .
	@touch $@

$(VENV)/%.txt: pyproject.toml | $(VENV)/pyvenv.cfg
	@"$(BIN)/python" tools/list_requirements.py $* > $@
	$(PIP) --requirement $@
