PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Two workers more than there are cores, since many tests wait for a process.
WORKERS ?= $(shell expr $$(nproc) + 2)
PYTEST = $(BIN)/pytest -q -rfEs -n $(WORKERS) --dist worksteal --durations 10
SECONDS_EACH ?= 120
MACHINE ?= $(shell uname -m)
CAPSTONE := from markpatch.arch.capstone_library import header_flags, library_path;

.PHONY: demo test test-exhaustive test-all test-unstable lint dist bench fuzz clean

demo: $(VENV)/installed
	@mkdir -p build
	cc $$($(BIN)/markpatch config --cflags) -O2 -s fixtures/server.c fixtures/store.c -o build/server
	$(BIN)/markpatch list build/server
	$(BIN)/markpatch enable build/server 'req_*' -o build/server.on
	build/server.on

test: $(VENV)/developing
	@sh tests/packages.sh
	$(MAKE) lint
	$(PYTEST) -m "not exhaustive"

test-exhaustive: $(VENV)/developing
	@sh tests/packages.sh --exhaustive
	$(PYTEST) -m exhaustive

# The tests of both in one run, so that the guests start first and no core waits between the two.
test-all: $(VENV)/developing
	@sh tests/packages.sh --exhaustive
	$(PYTEST)

test-unstable:
	sh tests/unstable.sh

lint: $(VENV)/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

dist: $(VENV)/developing
	@sh tests/packages.sh gcc libc6-dev $(if $(filter x86_64,$(shell uname -m)),,gcc-x86-64-linux-gnu libc6-dev-amd64-cross) \
		gcc-i686-linux-gnu libc6-dev-i386-cross gcc-arm-linux-gnueabihf libc6-dev-armhf-cross \
		$(if $(filter aarch64,$(shell uname -m)),,gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	MARKPATCH_DIST=$(MACHINE) $(BIN)/python -m build

bench: $(VENV)/developing
	@sh tests/packages.sh binutils gcc libc6-dev systemtap-sdt-dev bpftrace liblttng-ust-dev lttng-tools \
		clang-19 libclang-rt-19-dev g++ gdb postgresql-15 valgrind duktape-dev librust-lua52-sys-dev uftrace time \
		python3.11-dbg lld-19
	$(BIN)/pip install -q --no-deps -e . # compiles the C as it now stands, so that no measured run has to
	$(BIN)/python -m benchmarks

fuzz: $(VENV)/developing
	@sh tests/packages.sh
	cd tests && ../$(BIN)/python -m fuzzing $(SECONDS_EACH)
	@mkdir -p build
	clang-19 -g -fsanitize=fuzzer,address,undefined -Ic_src/include -Ic_src/runtime \
		fixtures/live/fuzz_message.c c_src/runtime/control_message.c -o build/fuzz_message
	cd build && ./fuzz_message -max_total_time=$(SECONDS_EACH) -verbosity=0
	ln -sf $$($(BIN)/python -c "$(CAPSTONE) print(library_path())") build/libcapstone.so.5
	clang-19 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover -Ic_src/index \
		$$($(BIN)/python -c "$(CAPSTONE) print(*header_flags())") fixtures/index/fuzz_index.c \
		c_src/index/*.c c_src/index/arch/*.c build/libcapstone.so.5 -o build/fuzz_index
	cd build && LD_LIBRARY_PATH=. ./fuzz_index -max_total_time=$(SECONDS_EACH) -max_len=2048 -verbosity=0
	gcc -g -O1 -shared -fPIC -fno-strict-aliasing -fsanitize=address,undefined -fno-sanitize-recover \
		c_src/drain/*.c -o build/sanitized_drain.so
	cd tests && LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		../$(BIN)/python -m fuzzing.sanitized_drain ../build/sanitized_drain.so $$(date +%s) $$((20 * $(SECONDS_EACH)))

# Debian's python3 has no pip of its own until python3-venv is installed. A system pip can stand in.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV) >/dev/null 2>&1 \
		|| { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip -q --python $(BIN)/python install pip; } 2>/dev/null \
		|| { sh tests/packages.sh python3-venv && $(PYTHON) -m venv $(VENV); }

PACKAGING := pyproject.toml hatch_build.py c_src/launcher/markpatch.c

$(VENV)/installed: $(PACKAGING) | $(BIN)/pip
	@CI= sh tests/packages.sh libdw1
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/developing: $(PACKAGING) | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@ $(VENV)/installed

clean:
	rm -rf build dist fixtures/build $(VENV)
