# Sourced by the scripts that need a package from a later Debian release.

unpack_from() { # SUITE PACKAGE...; into ./unpacked, with package lists of its own.
    local mirror own package
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mkdir -p lists/partial apt-cache none
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >sources
    touch status
    own=(-o "Dir::Etc::SourceList=$PWD/sources" -o "Dir::Etc::SourceParts=$PWD/none")
    own+=(-o "Dir::State::Lists=$PWD/lists" -o "Dir::State::status=$PWD/status")
    own+=(-o "Dir::Cache=$PWD/apt-cache" -o APT::Sandbox::User="$(id -un)")
    apt-get -qq "${own[@]}" --error-on=any update
    apt-get -qq "${own[@]}" download "${@:2}"
    for package in "${@:2}"; do dpkg-deb --extract "$package"_*.deb unpacked; done
}
