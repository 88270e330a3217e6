#!/bin/sh
# Runs the native tests on Debian unstable, which has the newest glibc, compilers and Python. It needs root.
# The system is kept in build/unstable, and gets a copy of the working tree. Arguments go to pytest.
# Tests that need a cross compiler or an emulator are skipped there.
set -eu
cd "$(dirname "$0")/.."

packages="binutils ca-certificates clang-19 elfutils g++ gcc gdb git libc6-dev libclang-rt-19-dev libjemalloc2
    lld-19 llvm-19 make musl-tools patchelf pkgconf python3 python3-venv strace systemtap-sdt-dev util-linux"

# Every mount is made in a namespace of our own, so none outlives this script.
if [ "${1:-}" != --in-namespace ]; then
    [ "$(id -u)" = 0 ] || { echo "Making and entering a Debian system takes root." >&2 && exit 2; }
    sh tests/packages.sh debootstrap git util-linux
    exec unshare --mount sh tests/unstable.sh --in-namespace "$@"
fi
shift

mkdir -p build/unstable
root=$(realpath build/unstable)
if [ ! -e "$root/etc/debian_version" ] || [ -e "$root/debootstrap" ]; then
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' | grep -v security | head -1)
    debootstrap --variant=minbase sid "$root" "$mirror"
fi

# The tests of old releases need the history.
rm -rf "$root/markpatch"
git clone -q --no-checkout . "$root/markpatch"
git ls-files -z --cached --others --exclude-standard -- . ':!build' |
    tar -c --null --ignore-failed-read -T - | tar -x -C "$root/markpatch"

# The system reaches the mirror as this machine does: with its names, its certificates and its settings for apt.
cp /etc/hosts /etc/resolv.conf "$root/etc"
apt-config dump | grep -E '^Acquire::(Check-|https?::|Retries)' >"$root/etc/apt/apt.conf.d/99host" || true
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/host-certificates.crt"
mount --bind "$root" "$root"
for folder in dev proc sys; do mount --rbind "/$folder" "$root/$folder"; done
# Under chroot the kernel would refuse to make user namespaces, which some tests do.
cd "$root" && pivot_root . mnt && umount -l /mnt && cd /markpatch

export PATH=/venv/bin:/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8
unset CI TMPDIR
if [ "$(cat /installed 2>/dev/null)" != "$packages" ]; then
    apt-get update -qq
    apt-get install -qq -y --no-install-recommends $packages >/dev/null
    python3 -m venv /venv
    echo "$packages" >/installed
fi
cp /etc/host-certificates.crt /etc/ssl/certs/ca-certificates.crt
if ! cmp -s pyproject.toml /venv/pyproject.toml; then
    env -u PIP_FIND_LINKS pip install -q -e '.[dev]'
    cp pyproject.toml /venv
fi
exec pytest -q -rfE -m "not exhaustive" "$@"
