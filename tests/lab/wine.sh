#!/bin/bash
# Set up Windows CPython with corelot's dependencies, and a Wine prefix to run it in.
set -euo pipefail
repository=$(realpath "$(dirname "$0")/../..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/corelot-lab/windows
version=3.11

python=$repository/.venv/bin/python
[ -x "$python" ] || python=python3
dependencies=$("$python" -c '
import sys, tomllib
project = tomllib.load(sys.stdin.buffer)["project"]
extras = sum(project["optional-dependencies"].values(), [])
for_cri = {each.partition(";")[0] for each in extras if each.startswith(("grpclib", "protobuf"))}
print(*project["dependencies"], *sorted(for_cri), sep="\n")
' <"$repository/pyproject.toml")
[ "$(cat "$cache/ready" 2>/dev/null)" != "$dependencies" ] || exit 0

echo "Installing Windows Python from conda-forge into $cache"
rm -rf "$cache"
mkdir -p "$cache"

make_prefix() {
    export WINEPREFIX=$cache/prefix WINEDEBUG=-all
    export WINEDLLOVERRIDES='mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe='
    wine winecfg -v win10  # It would claim to be Windows 7.
    wineserver --wait
}
make_prefix >"$cache/prefix.log" 2>&1 </dev/null &
prefix=$!

micromamba create --quiet --yes --prefix "$cache/python" --platform win-64 --channel conda-forge \
    "python=$version" >/dev/null
"$python" -m pip install --quiet --root-user-action=ignore --platform win_amd64 \
    --python-version "$version" --only-binary=:all: --target "$cache/packages" \
    --requirement <(echo "$dependencies")
wait "$prefix"
echo "$dependencies" >"$cache/ready"
