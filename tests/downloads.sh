#!/bin/sh
# Downloads into build/ what `make test` uses and cannot install. With --exhaustive it adds the kernels, guest systems
# and compilers of `make test-exhaustive`. It changes nothing else, and a second run waits for what the first has begun.
set -eu

lists=$(mktemp -d)
trap 'rm -rf "$lists"' EXIT

# Runs an apt command with the package lists of $release for $architecture, which needs no privileges.
private_apt() {
    own=$lists/$release-$architecture
    [ "$release" = stable ] || set -- "$@" -o Dir::Etc::SourceList="$own/sources.list" -o Dir::Etc::SourceParts=/dev/null
    "$@" -qq -c "$own/apt.conf"
}

# Downloads those lists, unless this run has. Parsing them takes seconds, so apt keeps the result for its next command.
update_lists() (
    own=$lists/$release-$architecture
    mkdir -p "$own/lists/partial" && exec 9<"$own" && flock 9
    [ ! -e "$own/updated" ] || exit 0
    : >"$own/status"
    # The system's hooks can empty its package cache, which an install may be using.
    cat >"$own/apt.conf" <<END
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Architectures;
APT { Architecture "$architecture"; Architectures "$architecture"; Sandbox::User "$(id -un)"; };
Acquire { Languages "none"; GzipIndexes "false"; };
Dir::State { Lists "$own/lists"; Status "$own/status"; };
Dir::Cache "$own" { pkgcache "pkgcache.bin"; srcpkgcache ""; };
END
    if [ "$release" = unstable ]; then
        codename=$(. /etc/os-release && echo "${VERSION_CODENAME:-}")
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $codename" 'Component: main' | head -1)
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >"$own/sources.list"
    fi
    private_apt apt-get update && : >"$own/updated"
)

# Unpacks packages of any architecture into build/FOLDER. kernel:FLAVOUR stands for the current kernel of that flavour,
# and its headers. unstable:FLAVOUR is the kernel alone, from Debian unstable.
fetch() (
    folder=build/$1 architecture=$2 && shift 2 && packages=$*
    mkdir -p "$folder" && exec 9<"$folder" && flock 9 && cd "$folder"
    [ "$(cat fetched 2>/dev/null)" != "$packages" ] || exit 0
    echo "Downloading Debian's $packages for $architecture into $folder"
    case $packages in unstable:*) release=unstable ;; *) release=stable ;; esac
    update_lists || exit 1
    names=
    for package in $packages; do
        if flavour=${package#unstable:} && [ "$flavour" != "$package" ]; then
            package=$(private_apt apt-cache depends "linux-image-$flavour" | sed -n 's/.*Depends: linux-image-/linux-binary-/p')
        fi
        if flavour=${package#kernel:} && [ "$flavour" != "$package" ]; then
            version=$(private_apt apt-cache depends "linux-image-$flavour" | sed -n "s/.*Depends: linux-image-\(.*\)-$flavour/\1/p")
            package="linux-image-$version-$flavour linux-headers-$version-$flavour linux-headers-$version-common"
        fi
        names="$names $package"
    done
    private_apt apt-get download $names || exit 1
    for package in ./*.deb; do dpkg -x "$package" . || exit 1; done
    rm ./*.deb && echo "$packages" >fetched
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
    start_fetch libdw-arm64 arm64 libdw1 libelf1
    start_fetch guest-amd64 amd64 libc6 libgcc-s1 libstdc++6 libffi8 liblzma5 libbz2-1.0 $python
    sh tests/compilers.sh
fi
wait
