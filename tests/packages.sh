#!/bin/sh
# Installs the Debian packages named, or else those that `make test` uses. With --exhaustive it adds those of
# `make test-exhaustive`. Unless packages are named, it also runs downloads.sh.
# Where it may not, it prints the command; the tests that need them are then skipped, except in CI, where that fails.
set -eu

wanted="binutils g++ gcc git libc6-dev make
    g++-aarch64-linux-gnu g++-arm-linux-gnueabihf g++-i686-linux-gnu
    libc6-dev-arm64-cross libc6-dev-armhf-cross libc6-dev-i386-cross libc6-i386
    clang-14 clang-19 lld-19 llvm-19 mold qemu-user gdb valgrind spin libclang-rt-19-dev pkgconf cmake meson ninja-build
    dwz elfutils gdb-multiarch libjemalloc2 musl-tools patchelf strace php8.2-cli
    bpftrace golang-go openjdk-17-jdk-headless ruby util-linux postgresql-15 redis-server redis-tools sqlite3 libpython3.11-testsuite python3.11 python3.11-dbg python3.11-minimal systemtap-sdt-dev"

install_missing() {
    missing=
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0

    install="apt-get install -y --no-install-recommends$missing"
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian. The full tests need its equivalents of:$missing"
    elif [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null; then
        echo "Installing Debian packages:$missing"
        [ "$(id -u)" = 0 ] && as_root= || as_root="sudo -n"
        $as_root sh -c "apt-get update -qq && DEBIAN_FRONTEND=noninteractive $install -qq >/dev/null" && return 0
        echo "That failed. To try again, run: sudo apt-get update && sudo $install"
    else
        echo "Some tests need packages that this user may not install. Run: sudo apt-get update && sudo $install"
    fi
    echo "Going on with the tests that this machine can run."
    [ -z "${CI:-}" ]
}

case "${1:-}" in
"") install_missing $wanted ;;
--exhaustive) install_missing $wanted cpio linux-kbuild-6.1 qemu-system-arm qemu-system-x86 ;;
*) install_missing "$@"; exit ;;
esac

sh tests/downloads.sh "$@"
