#!/bin/sh
# Fetches recent releases of gcc and clang from conda-forge into build/compilers, for tests/header/test_header_compilers.py.
set -eu
prefix=$(cd "$(dirname "$0")/.." && pwd)/build/compilers
mkdir -p "$(dirname "$prefix")"
exec 9>"$prefix.lock" && flock 9

if [ -x "$prefix/bin/g++" ] && [ -x "$prefix/bin/clang++" ] && [ -x "$prefix/bin/ld.lld" ]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "micromamba is not installed, so gcc 16 and clang 23 cannot be fetched and their tests will not run" >&2
    [ -z "${CI:-}" ]
    exit
fi
micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    gcc=16 gxx=16 clang=23 clangxx=23 lld
