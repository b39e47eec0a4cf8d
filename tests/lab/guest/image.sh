#!/bin/bash
# Build the Dockerfile without a registry. It takes root, buildah and mmdebstrap.
#
#   image.sh build FILE    write the image localhost/corelot:test there, for `ctr images import`
#
# Debian with its own Python stands in for the base image, and the wheels are fetched beforehand.
set -euo pipefail
repository=$(realpath "$(dirname "$0")/../../..")
base=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab/base-$(cat "$0" "$repository/pyproject.toml" | sha256sum | cut -c 1-12)
work=$(mktemp -d /var/tmp/corelot-image.XXXXXX)
trap 'rm -rf "$work"' EXIT

buildah() {
    command buildah --root "$work/root" --runroot "$work/run" --storage-driver vfs "$@"
}

fetch() {
    mkdir -p "$work/made/wheels" "$(dirname "$base")"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mmdebstrap --quiet --variant=essential --include=python3-pip \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook='rm "$1"/usr/lib/python3*/EXTERNALLY-MANAGED "$1"/etc/apt/sources.list' \
        bookworm "$work/made/base.tar" "$mirror"
    "$repository/.venv/bin/python" -m pip download --quiet --dest "$work/made/wheels" \
        --python-version 3.11 --only-binary :all: "$repository[kube]" hatchling
    mv -T "$work/made" "$base"
}

[ -d "$base" ] || fetch
container=$(buildah from scratch)
buildah add --quiet "$container" "$base/base.tar" /
buildah config --env PATH=/usr/local/bin:/usr/bin:/bin --env PIP_NO_INDEX=1 \
    --env PIP_FIND_LINKS=/wheels "$container"
buildah commit --quiet --rm "$container" "$(awk '$1 == "FROM" {print $2}' "$repository/Dockerfile")"
buildah build --quiet --isolation chroot --pull-never --volume "$base/wheels:/wheels:ro" \
    --tag localhost/corelot:test "$repository"
buildah push --quiet localhost/corelot:test "docker-archive:$2:localhost/corelot:test"
