#!/bin/sh
# Downloads into build/ what `make test` uses and cannot install. With --exhaustive it adds the kernels, guest systems
# and compilers of `make test-exhaustive`. It changes nothing else, and a second run waits for what the first has begun.
set -eu

# Unpacks packages of any architecture into build/FOLDER, with package lists of their own, which needs no privileges.
# kernel:FLAVOUR stands for the current kernel of that flavour, and its headers. unstable:FLAVOUR is the kernel alone,
# from Debian unstable.
fetch() (
    folder=build/$1 architecture=$2 && shift 2 && packages=$*
    mkdir -p "$folder" && exec 9<"$folder" && flock 9
    [ "$(cat "$folder/fetched" 2>/dev/null)" != "$packages" ] || exit 0
    mkdir -p "$folder/lists/partial" && cd "$folder" && : >status
    echo "Downloading Debian's $packages for $architecture into $folder"
    # The system's hooks can empty its package cache, which an install may be using.
    printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >no-hooks.conf
    set -- -qq -c no-hooks.conf -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Lists="$PWD/lists" -o Dir::State::Status="$PWD/status" -o Dir::Cache="$PWD" -o Acquire::Languages=none
    if [ "${packages#unstable:}" != "$packages" ]; then
        release=$(. /etc/os-release && echo "${VERSION_CODENAME:-}")
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" 'Component: main' | head -1)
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

start_fetch() {
    command -v apt-get >/dev/null || return 0
    fetch "$@" || echo "Downloading into build/$1 failed, so the tests that use it cannot run." &
}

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
    start_fetch sqlite-arm64 arm64 sqlite3 libsqlite3-0 libreadline8 libtinfo6
    start_fetch guest-amd64 amd64 libc6 libgcc-s1 libstdc++6 libffi8 liblzma5 libbz2-1.0 $python
    sh tests/compilers.sh
fi
wait
