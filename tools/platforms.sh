#!/usr/bin/env bash
# What `make wheel` and `make check-NAME` run: platforms.sh NAME [pytest arguments]
#
# Each check works in a temporary directory, from a new source distribution, so it sees only what ships.
set -euo pipefail
shopt -s inherit_errexit

OLDEST_PYTHON=3.11
NEWEST_PYTHON=3.15
# Emulators are some 50 times slower, so they run a few cases of each test.
SAMPLE=(--sample 2 --hypothesis-profile brief)

check=$1
pytest_arguments=("${@:2}")
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1

# run_quietly COMMAND...: shows the output only of a failure.
run_quietly() {
    "$@" > "$work/log" 2>&1 || { cat "$work/log" >&2; return 1; }
}

# Leaves the sources in source/, and in suite/ all of them but the package.
unpack_sdist() {
    run_quietly python -m build --sdist --outdir "$work" "$root"
    mkdir "$work/source" "$work/suite"
    tar -xf "$work"/*.tar.gz -C "$work/source" --strip-components 1
    tar -xf "$work"/*.tar.gz -C "$work/suite" --strip-components 1 --exclude fastnn --exclude '*.egg-info'
    diff -r -x __pycache__ "$root/tests" "$work/suite/tests"
    cd "$work/suite"
}

# create_conda_python DIRECTORY VERSION PLATFORM
create_conda_python() {
    run_quietly micromamba create --yes --channel conda-forge --prefix "$work/$1" --platform "$3" "python=$2"
}

# build_wheel PYTHON [PIP OPTION...]: sets $wheel.
build_wheel() {
    run_quietly "$1" -m pip wheel --no-deps --wheel-dir "$work/built" "${@:2}" "$work/source"
    wheel=$(ls "$work"/built/*.whl)
}

# Sets $wheel to the one from `make wheel`.
find_wheel() {
    wheel=$(ls "$root"/dist/*.whl) || { echo "Run \`make wheel\` first." >&2; return 1; }
}

# install_wheel PYTHON [PIP ARGUMENT...]: with the extra $extra (default: test), into a new venv/.
install_wheel() {
    "$1" -m venv "$work/venv"
    run_quietly "$work/venv/bin/pip" install --no-compile --only-binary :all: "${wheel}[${extra:-test}]" "${@:2}"
    # Every module and stub must ship, and the wheel must be of these sources.
    diff -r -x __pycache__ -x '*.so' "$root/fastnn" "$work"/venv/lib/python3.??/site-packages/fastnn
}

# install_foreign PLATFORM DIRECTORY REQUIREMENT...: for a Python that this machine cannot run itself.
install_foreign() {
    run_quietly python -m pip install --only-binary :all: --python-version $OLDEST_PYTHON \
        --platform "$1" --target "$2" "${@:3}"
}

# run_all_tests PYTHON...
run_all_tests() {
    "$@" tools/check_install.py "$wheel"
    "$@" -m pytest -q "${pytest_arguments[@]}"
}

# run_emulated_tests ISA PYTHON...: a sample of the tests that run on each instruction set.
run_emulated_tests() {
    export SKIP_COMPILER_TESTS=1
    "${@:2}" tools/check_install.py "$wheel" "$1"
    "${@:2}" -m pytest -q -k "$1 and not self_check and not fastnn_isa" "${SAMPLE[@]}" "${pytest_arguments[@]}"
}

check_wheel() {
    # Python's own link command may name directories of the machine that built it.
    LDSHARED="${CC:-cc} -shared" build_wheel python
    rm -rf "$root/dist"
    run_quietly auditwheel repair --strip --wheel-dir "$root/dist" "$wheel"
    cp "$work"/*.tar.gz "$root/dist"
    find_wheel
    install_wheel python "${wheel}[test-numba,test-onnx,test-torch]"
    run_all_tests "$work/venv/bin/python"
}

check_x86() {
    find_wheel
    extra=test-core install_wheel python
    pytest_arguments+=(--core) # the other test modules import Polars, which needs AVX
    # NumPy's OpenBLAS must keep to the emulated CPU, whatever the environment tells it.
    OPENBLAS_CORETYPE=Nehalem run_emulated_tests portable qemu-x86_64 -cpu Nehalem "$work/venv/bin/python"
    # Unlike a CPU, qemu 7.2 faults on the lanes that a masked load leaves out.
    export SKIP_GUARD_PAGES=1
    OPENBLAS_CORETYPE=Haswell run_emulated_tests avx2 qemu-x86_64 -cpu Haswell-noTSX,check=off \
        "$work/venv/bin/python"
}

check_aarch64() {
    create_conda_python arm $OLDEST_PYTHON linux-aarch64
    create_conda_python host $OLDEST_PYTHON linux-64
    # pip would take the platform below for its own, so it must not install the build requirements.
    run_quietly "$work/host/bin/python" -m pip install setuptools Cython numpy
    CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
        CFLAGS="-DNDEBUG -fwrapv -I$work/arm/include/python$OLDEST_PYTHON" \
        _PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.so \
        build_wheel "$work/host/bin/python" --no-build-isolation
    install_foreign linux_aarch64 "$work/arm/lib/python$OLDEST_PYTHON/site-packages" "${wheel}[test]" \
        --platform=manylinux{2014,_2_26,_2_27,_2_28}_aarch64
    # As sys.executable, this keeps the tests' child processes emulated too.
    printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0" "%s" "$@"\n' \
        "$work/arm/bin/python" > "$work/arm/bin/emulated"
    chmod +x "$work/arm/bin/emulated"
    OPENBLAS_CORETYPE=ARMV8 run_emulated_tests neon "$work/arm/bin/emulated"
}

check_clang() {
    CC=clang LDSHARED="clang -shared" build_wheel python
    install_wheel python
    # LLVM 14's libomp itself aborts, or reports a wild count, when that variable is not a number.
    pytest_arguments+=(--deselect tests/test_threads.py::test_invalid_omp_num_threads_is_ignored)
    run_all_tests "$work/venv/bin/python"
}

# list_oldest_versions TABLE KEY: the lowest releases that this list in pyproject.toml admits.
list_oldest_versions() {
    python -c 'import sys, tomllib
requirements = tomllib.load(open("pyproject.toml", "rb"))[sys.argv[1]][sys.argv[2]]
print(*(each.replace(">=", "==") for each in requirements), sep="\n")' "$@"
}

check_oldest() {
    create_conda_python old $OLDEST_PYTHON linux-64
    list_oldest_versions build-system requires > "$work/to_build.txt"
    list_oldest_versions project dependencies > "$work/to_run.txt"
    cat "$work"/to_*.txt
    run_quietly "$work/old/bin/python" -m pip install --requirement "$work/to_build.txt"
    build_wheel "$work/old/bin/python" --no-build-isolation
    # Recent releases of PyArrow need NumPy 2, and do not declare it.
    install_wheel "$work/old/bin/python" --requirement "$work/to_run.txt" "pyarrow<21"
    run_all_tests "$work/venv/bin/python"
}

check_newest() {
    create_conda_python new $NEWEST_PYTHON linux-64
    FASTNN_OPENMP=0 build_wheel "$work/new/bin/python"
    install_wheel "$work/new/bin/python"
    run_all_tests "$work/venv/bin/python"
}

# The environment and the command of the musllinux jobs, with this machine's C library.
check_core() {
    find_wheel
    extra=test-core install_wheel python
    pytest_arguments+=(--core)
    run_all_tests "$work/venv/bin/python"
}

check_windows() {
    export WINEPREFIX="$work/wine" WINEDEBUG=-all
    trap 'wineserver --kill || true; rm -rf "$work"' EXIT
    create_conda_python win $OLDEST_PYTHON win-64
    rm -rf "$work/win/lib" # Wine could take it for Lib
    run_quietly wine winecfg -v win10
    # Wine's own C library lacks functions that NumPy calls. Python came with Microsoft's.
    export WINEDLLOVERRIDES=ucrtbase=n,b
    local packages="$work/win/Lib/site-packages"
    # pip reads platform markers as on Linux, so what only Windows needs is named here.
    install_foreign win_amd64 "$packages" build colorama tzdata setuptools Cython numpy
    cp tools/wine/ziglang.py "$packages"
    serve_zig &
    TMPDIR=$work run_quietly run_windows_python -m build --wheel --no-isolation --skip-dependency-check \
        --outdir ../built ../source
    kill $!
    wheel=$(ls ../built/*.whl)
    # Later releases of safetensors need bcryptprimitives.dll, which Wine 8 lacks.
    install_foreign win_amd64 "$packages" --upgrade "${wheel}[test]" safetensors==0.4.3
    # Dask's cluster never starts under Wine. The manual's scikit-learn examples start one too.
    pytest_arguments+=(-k "not dask and not scikit-learn")
    run_all_tests run_windows_python
}

# Runs the commands that tools/wine/ziglang.py leaves.
serve_zig() {
    while sleep 0.2 && [[ -d $work ]]; do
        for job in "$work"/zig*; do
            [[ -e $job/waiting ]] || continue
            mv "$job/waiting" "$job/running"
            (set +e; sh "$job/running" &> "$job/output"; echo $? > "$job/ended"; mv "$job"/{ended,status}) &
        done
    done
}

# Under Wine, Python cannot use a file as a standard stream.
run_windows_python() {
    true | wine "$work/win/python.exe" "$@" 2>&1 | cat
}

# cross_compile ZIG_TARGET PLATFORM CONDA_PLATFORM NUMPY_TAG [LINKER FLAG...]
cross_compile() {
    local clang="python -m ziglang cc -target $1" headers=$work/$1
    create_conda_python "$1" $OLDEST_PYTHON "$3"
    install_foreign "$4" "$headers" --no-compile numpy
    rm -rf "$work"/source/build/{lib,temp}.*
    (cd "$work/source" && CC=$clang LDSHARED="$clang -shared -s ${*:5}" _PYTHON_HOST_PLATFORM=$2 \
        CFLAGS="-O3 -DNDEBUG -fwrapv -I$headers/include/python$OLDEST_PYTHON -I$headers/numpy/_core/include" \
        SETUPTOOLS_EXT_SUFFIX=.so run_quietly python setup.py build_ext)
    if grep 'leaving out' "$work/log" | grep -v OpenMP; then return 1; fi
    echo "$1: linked $(basename -s .so "$work"/source/build/lib.*/fastnn/_native/*.so | xargs)"
}

check_cross() {
    local as_on_macos=(-undefined dynamic_lookup)
    cross_compile aarch64-macos.11.0 macosx-11.0-arm64 osx-arm64 macosx_14_0_arm64 "${as_on_macos[@]}"
    cross_compile x86_64-macos.11.0 macosx-11.0-x86_64 osx-64 macosx_14_0_x86_64 "${as_on_macos[@]}"
    # Only the C library differs from what the other checks run, so one target is enough.
    FASTNN_TARGETS=neon cross_compile aarch64-linux-musl linux-aarch64 linux-aarch64 musllinux_1_2_aarch64
    FASTNN_TARGETS=portable cross_compile x86_64-linux-musl linux-x86_64 linux-64 musllinux_1_2_x86_64
}

check_workflow() {
    run_quietly micromamba create --yes --channel conda-forge --prefix "$work/lint" actionlint shellcheck
    PATH="$work/lint/bin:$PATH" actionlint "$root"/.github/workflows/*.yml
    for platform in linux macos windows; do
        cibuildwheel --print-build-identifiers --platform $platform "$work/source" | xargs
    done
    python "$root/tools/check_job_dependencies.py"
}

unpack_sdist
"check_$check"
