# Sourced by the other scripts. `prepare [EXTRAS]` installs whatever the checkout's .venv still
# lacks, Java included, and puts it first on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

prepare() {
    [[ -x $venv/bin/pip ]] || create_venv
    export PATH=$venv/bin:$PATH
    install_project "${1:-}"
    if (($(get_java_version) < 17)); then
        install_java
        export JAVA_HOME=$venv
    fi
}

# Like `prepare test`, but .venv-oldest, with each dependency at its lower bound in pyproject.toml.
prepare_oldest() {
    venv=$root/.venv-oldest
    local python=${PYTHON:-python3.11}
    if [[ $(get_java_version) != 17 ]]; then
        exit_with_error "PySpark 3.5 needs Java 17. Set JAVA_HOME to it."
    fi
    if [[ ! -x $venv/bin/pip ]]; then
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' ||
            exit_with_error "PySpark 3.5 needs Python 3.11, and $python is not. Name it with PYTHON=..."
        "$python" -m venv "$venv" >&2
    fi
    export PATH=$venv/bin:$PATH
    python "$root/scripts/oldest_versions.py" >"$venv/constraints.txt"
    install_project test --constraint "$venv/constraints.txt"
}

# The integration tests download jars with Maven, and servers from conda-forge.
prepare_integration() {
    command -v micromamba >/dev/null ||
        exit_with_error "The integration tests need micromamba on PATH: https://mamba.readthedocs.io"
    install_debian_package maven mvn
}

# `install_debian_package PACKAGE PROGRAM` does nothing if PROGRAM is on PATH.
install_debian_package() {
    local as_root=
    command -v "$2" >/dev/null && return
    command -v apt-get >/dev/null || exit_with_error "$2 is not on PATH. Install $1."
    [[ $EUID == 0 ]] || as_root=sudo
    echo "Installing $1 with apt-get." >&2
    $as_root apt-get update -qq
    $as_root apt-get install -qq --no-install-recommends "$1" >/dev/null
}

exit_with_error() {
    echo "$1" >&2
    exit 1
}

create_venv() {
    local python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        exit_with_error "cfspark needs Python 3.11 or later, and $python is not. Name one with PYTHON=..."
    fi
    "$python" -m venv "$venv" >&2
}

# A copy of pyproject.toml records what each set of extras was last installed from.
# Arguments after the extras go to pip.
install_project() {
    local package=".${1:+[$1]}" record=$venv/installed${1:+-$1}.toml
    if [[ -f $record && $(<"$record") == "$(<"$root/pyproject.toml")" ]]; then
        return
    fi
    echo "Installing $package into $venv. The first time takes a few minutes." >&2
    (cd "$root" && python -m pip install --quiet --disable-pip-version-check --editable "$package" "${@:2}") >&2
    cp "$root/pyproject.toml" "$record"
}

# The major version of the Java that Spark would pick, or 0 if there is none.
get_java_version() {
    local version
    version=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1) &&
        [[ $version =~ version\ \"([0-9]+) ]] &&
        echo "${BASH_REMATCH[1]}" || echo 0
}

install_java() {
    install_project java
    cp "$root/scripts/java-wrapper.sh" "$venv/bin/java"
    chmod +x "$venv/bin/java"
}
