#!/bin/bash
# cri-api's own schema, from Debian's packages of its source.
#
#   cri_schema.sh fetch    unpack it, unless it is in the cache
#   cri_schema.sh find     print the folder that its imports are relative to, or fail
set -euo pipefail
source "$(dirname "$0")/other_suite.sh"
cache=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab
schema=$cache/cri-api

fetch() {
    echo "Fetching cri-api into $cache"
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    # The first suite whose cri-api has affinity_cpus.
    unpack_from trixie golang-github-kubernetes-cri-api-dev golang-github-gogo-protobuf-dev
    mv -T unpacked/usr/share/gocode/src "$schema"
}

case $1 in
    fetch) [ -d "$schema" ] || fetch ;;
    find) [ -d "$schema" ] && echo "$schema" ;;
esac
