#!/bin/bash
# containerd, runc, CNI plugins and an image for the guest, of Debian packages that are unpacked.
#
#   runtime.sh fetch    make them, unless they are in the cache
#   runtime.sh find     print their folder, or fail if they are not there
#
# CONTAINERD_SUITE names the Debian release that containerd comes from: trixie has 1.7, and forky 2.
set -euo pipefail
source "$(dirname "$0")/../other_suite.sh"
cache=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab
suite=${CONTAINERD_SUITE:-trixie} # The first whose containerd has NRI.
runtime=$cache/runtime-$suite-$(sha256sum <"$0" | cut -c 1-12)

unpack() { # PACKAGE
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$1"
    dpkg-deb --extract "$1"_*.deb unpacked
}

build_image() { # In the layout that `ctr images import` reads. It also serves as the sandbox.
    mkdir -p root/bin
    cp made/bin/busybox root/bin
    for applet in sh sleep grep true; do ln -s busybox "root/bin/$applet"; done
    tar -C root --owner 0 --group 0 -cf layer.tar .
    cat >config.json <<END
{"architecture": "amd64", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -c 1-64)"]}}
END
    echo '[{"Config": "config.json", "RepoTags": ["localhost/busybox:1"], "Layers": ["layer.tar"]}]' \
        >manifest.json
    tar -cf made/image.tar manifest.json config.json layer.tar
}

fetch() {
    echo "Fetching a container runtime for the guest into $cache"
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    unpack_from "$suite" containerd
    unpack runc # That of the other suite would need a newer libc.
    unpack busybox-static
    unpack containernetworking-plugins
    mkdir -p made/bin made/cni
    cp unpacked/usr/lib/cni/{ptp,host-local,loopback} made/cni
    for program in containerd containerd-shim-runc-v2 ctr runc busybox; do
        find unpacked -type f -path "*bin/$program" -exec cp {} made/bin/ \;
    done
    build_image
    mv -T made "$runtime"
}

case $1 in
    fetch) [ -d "$runtime" ] || fetch ;;
    find) [ -d "$runtime" ] && echo "$runtime" ;;
esac
