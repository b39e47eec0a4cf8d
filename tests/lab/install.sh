#!/bin/bash
# Install what the tests need beyond Python, on Debian. Where that cannot be done, say so and
# succeed: the tests that need it then skip.
set -euo pipefail
here=$(dirname "$(realpath "$0")")

give_up() {
    echo "$0: $1; the tests that need it will skip" >&2
    exit 0
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --non-interactive "$@"; fi
}

grep -qsx ID=debian /etc/os-release || give_up "this is not Debian, so nothing is installed"

packages=(chromium hwloc-nox libvirt-clients libxml2-utils openssl fish zsh)
architecture=$(dpkg --print-architecture)
if [ "$architecture" = amd64 ]; then
    # The guest runs this machine's programs, so its systemd is installed here too.
    packages+=(qemu-system-x86 cpio kmod xz-utils systemd dbus dbus-user-session)
    packages+=(gcc make libelf1)  # For its cpufreq driver.
    packages+=(wine wine64)
    packages+=(podman crun)
    packages+=(libvirt-daemon libvirt-daemon-driver-qemu systemd-container)  # They enable no service.
fi

missing=()
for package in "${packages[@]}"; do
    state=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
    [ "$state" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
    echo "Installing ${missing[*]}"
    # --no-remove, or systemd could displace another init.
    as_root apt-get -qq update &&
        as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install \
            --no-install-recommends --no-remove "${missing[@]}" >/dev/null ||
        give_up "cannot install ${missing[*]}"
fi

kubernetes=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab/kubernetes
if [ ! -x "$kubernetes/bin/kubectl" ]; then
    echo "Installing etcd and Kubernetes from conda-forge into $kubernetes"
    micromamba create --quiet --yes --prefix "$kubernetes" --channel conda-forge \
        kubernetes-server=1.34 kubernetes-client=1.34 etcd >/dev/null ||
        echo "$0: that takes micromamba; the tests that need Kubernetes will skip" >&2
fi

# Only unpacked, since installing it would start a server.
prometheus=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab/prometheus
unpack_prometheus() (
    mkdir -p "$prometheus" && cd "$prometheus" && apt-get -qq download prometheus &&
        dpkg-deb --extract prometheus_*.deb . && rm prometheus_*.deb
)
[ -x "$prometheus/usr/bin/promtool" ] || unpack_prometheus ||
    { as_root apt-get -qq update && unpack_prometheus; } ||
    echo "$0: cannot fetch Prometheus; its tests will skip" >&2

[ "$architecture" = amd64 ] || give_up "the guest and Wine need an amd64 machine"
bash "$here/cri_schema.sh" fetch || echo "$0: cannot fetch cri-api; its tests will skip" >&2
bash "$here/wine.sh" || echo "$0: cannot set up Windows Python; its tests will skip" >&2
# Old package lists name a kernel that the mirror no longer has.
bash "$here/guest/kernel.sh" fetch ||
    { as_root apt-get -qq update && bash "$here/guest/kernel.sh" fetch; } ||
    give_up "cannot fetch a kernel for the guest"
GUEST_LINUX=6.12 bash "$here/guest/kernel.sh" fetch ||
    { as_root apt-get -qq update && GUEST_LINUX=6.12 bash "$here/guest/kernel.sh" fetch; } ||
    echo "$0: cannot fetch Linux 6.12; its tests will skip" >&2
bash "$here/guest/irqbalance.sh" fetch ||
    echo "$0: cannot fetch irqbalance; its test will skip" >&2
bash "$here/guest/fakefreq.sh" build ||
    { as_root apt-get -qq update && bash "$here/guest/fakefreq.sh" build; } ||
    give_up "cannot build a cpufreq driver for the guest"
