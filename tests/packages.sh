#!/bin/sh
# Installs the Debian packages named, or else those that `make test` uses. With --exhaustive it adds the emulators,
# kernels and compilers of `make test-exhaustive`.
# Where it may not, it prints the command; the tests that need them are then skipped, except in CI, where that fails.
set -eu

wanted="binutils g++ gcc git libc6-dev make
    g++-aarch64-linux-gnu g++-arm-linux-gnueabihf g++-i686-linux-gnu
    libc6-dev-arm64-cross libc6-dev-armhf-cross libc6-dev-i386-cross libc6-i386
    clang-14 clang-19 lld-19 llvm-19 mold qemu-user gdb valgrind spin libclang-rt-19-dev pkgconf cmake meson ninja-build
    elfutils gdb-multiarch libjemalloc2 musl-tools patchelf strace php8.2-cli
    bpftrace golang-go openjdk-17-jdk-headless ruby util-linux postgresql-15 redis-server redis-tools libpython3.11-testsuite python3.11 python3.11-minimal systemtap-sdt-dev"

# Unpacks packages of any architecture into build/FOLDER, with package lists of their own, which needs no privileges.
# kernel:FLAVOUR stands for the current kernel of that flavour, and its headers. unstable:FLAVOUR is the kernel alone,
# from Debian unstable.
fetch() (
    folder=build/$1 architecture=$2 && shift 2 && packages=$*
    [ "$(cat "$folder/fetched" 2>/dev/null)" != "$packages" ] || exit 0
    mkdir -p "$folder/lists/partial" && cd "$folder" && : >status
    echo "Downloading Debian's $packages for $architecture into $folder"
    set -- -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Lists="$PWD/lists" -o Dir::State::Status="$PWD/status" -o Dir::Cache="$PWD" -o Acquire::Languages=none
    if [ "${packages#unstable:}" != "$packages" ]; then
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -1)
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >sources.list
        set -- "$@" -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null
    fi
    apt-get "$@" update || exit 1
    for package in $packages; do
        if flavour=${package#unstable:} && [ "$flavour" != "$package" ]; then
            package=$(apt-cache "$@" depends "linux-image-$flavour" | sed -n 's/.*Depends: linux-image-/linux-binary-/p')
        fi
        if flavour=${package#kernel:} && [ "$flavour" != "$package" ]; then
            version=$(apt-cache "$@" depends "linux-image-$flavour" | sed -n "s/.*Depends: linux-image-\(.*\)-$flavour/\1/p")
            package="linux-image-$version-$flavour linux-headers-$version-$flavour linux-headers-$version-common"
        fi
        apt-get "$@" download $package || exit 1
    done
    for package in ./*.deb; do dpkg -x "$package" . || exit 1; done
    rm -rf lists ./*.bin ./*.deb && echo "$packages" >fetched
)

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

start_fetch() {
    command -v apt-get >/dev/null || return 0
    fetch "$@" || echo "Downloading into build/$1 failed, so the tests that use it cannot run." &
}

case "${1:-}" in
"") install_missing $wanted ;;
--exhaustive) install_missing $wanted cpio linux-kbuild-6.1 qemu-system-arm qemu-system-x86 ;;
*) install_missing "$@"; exit ;;
esac

# Debian's own Python and libstdc++ have USDT probes, and the cross compilers' libraries do not.
python="python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libexpat1 zlib1g"
start_fetch arm64 arm64 libstdc++6
start_fetch armhf armhf libstdc++6 $python
start_fetch i386 i386 libstdc++6 $python

if [ "${1:-}" = --exhaustive ]; then
    start_fetch kernel-amd64 amd64 kernel:cloud-amd64 busybox-static
    start_fetch kernel-arm64 arm64 kernel:cloud-arm64 busybox-static
    start_fetch kernel-armhf armhf kernel:armmp busybox-static
    start_fetch kernel-unstable amd64 unstable:cloud-amd64 busybox-static
    start_fetch guest-arm64 arm64 libc6 libgcc-s1 libstdc++6 libffi8 liblzma5 libbz2-1.0 $python
    start_fetch guest-amd64 amd64 libc6 libgcc-s1 libstdc++6 libffi8 liblzma5 libbz2-1.0 $python
    sh tests/compilers.sh
fi
wait
