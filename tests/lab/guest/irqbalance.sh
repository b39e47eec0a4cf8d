#!/bin/bash
# Debian's irqbalance for the guest. It is unpacked, since installing it would start it here.
#
#   irqbalance.sh fetch    unpack it, unless it is in the cache
#   irqbalance.sh find     print its folder, or fail if it is not there
set -euo pipefail

cache=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab
folder=$cache/irqbalance

fetch() {
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download irqbalance
    dpkg-deb --extract irqbalance_*.deb made
    mv -T made "$folder"
}

case $1 in
    fetch) [ -d "$folder" ] || fetch ;;
    find) [ -d "$folder" ] && echo "$folder" ;;
esac
