#!/bin/bash
# The guest's kernel and initramfs, made of Debian packages that are unpacked, not installed.
#
#   kernel.sh fetch    make them, unless they are in the cache
#   kernel.sh find     print their folder, or fail if they are not there
#
# GUEST_LINUX names a series that Debian offers beside its default one, such as 6.12.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
PATH=$PATH:/usr/sbin:/sbin

cache=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab
# Named after what it is made from, so that a changed recipe makes a new one.
kernel=$cache/$(cat "$here/kernel.sh" "$here/mount-root.sh" | sha256sum | cut -c 1-12)
series=${GUEST_LINUX:+-$GUEST_LINUX}
kernel+=$series

unpack() {  # PACKAGE FOLDER
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$1"
    dpkg-deb --extract "$1"_*.deb "$2"
}

fetch() {
    echo "Fetching a kernel for the guest into $cache"
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    image=$(apt-cache depends "linux-image$series-amd64" | awk '/Depends: linux-image/ {print $2}')
    unpack "$image" linux
    unpack busybox-static busybox
    [ -d linux/lib ] || ln -s usr/lib linux/lib
    version=$(basename linux/lib/modules/*)
    depmod -b linux "$version"

    mkdir -p made initramfs/{bin,modules,lower,ram,new}
    find busybox -type f -path '*/bin/busybox' -exec cp {} initramfs/bin/ \;
    install -m 755 "$here/mount-root.sh" initramfs/init
    # Numbered, so that a glob loads them in the order of their dependencies.
    number=10
    modprobe -d "$work/linux" -S "$version" -a --show-depends \
        virtio_pci 9pnet_virtio 9p overlay virtio_net loop veth |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
        while read -r module; do
            number=$((number + 1))
            xz -dcf "$module" >"initramfs/modules/$number.ko"
        done
    (cd initramfs && find . | cpio --quiet -o -H newc) >made/initramfs
    cp "linux/boot/vmlinuz-$version" made/vmlinuz
    mv -T made "$kernel"
}

case $1 in
    fetch) [ -d "$kernel" ] || fetch ;;
    find) [ -d "$kernel" ] && echo "$kernel" ;;
esac
