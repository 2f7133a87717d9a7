# shellcheck shell=bash
# Sourced by the scripts that install what they need.

export PATH=$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# rig_variables [EXCEPTION]: the variables that steer the tests and benchmarks, for `env`.
rig_variables() {
    local name
    variables=()
    for name in PATH "${!SOAK_@}" "${!VHOST_USER_TAP@}" "${!RUST_@}"; do
        [ "$name" = "${1:-}" ] || variables+=("$name=${!name}")
    done
}

# Runs a test or a benchmark as root, since it makes network namespaces.
rig_as_root() {
    rig_variables
    as_root env "${variables[@]}" "$@"
}

# cargo_program test|bench OPTION...: builds one test or benchmark, and prints its path.
cargo_program() {
    cargo "$@" --locked --workspace --config 'target."cfg(all())".runner="echo"' | cut -d' ' -f1
}

# need COMMAND:PACKAGE...: installs the packages of the commands, or absolute paths, that are missing.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%:*}" > /dev/null || [[ $pair = /* && -e ${pair%%:*} ]] || missing+=("${pair#*:}")
    done
    [ ${#missing[@]} = 0 ] && return
    if ! command -v apt-get > /dev/null; then
        say "install these first (Debian's names): ${missing[*]}"
        exit 1
    fi
    say "installing ${missing[*]}"
    as_root apt-get update -qq || say "some package lists could not be updated"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "${missing[@]}" \
        | { grep --line-buffered -E '^(Get|Setting up)' || true; } >&2
}

need_rust() {
    need cc:gcc /usr/include/stdio.h:libc6-dev
    [[ $(cargo --version 2> /dev/null) =~ \ 1\.([0-9]+) && ${BASH_REMATCH[1]} -ge 95 ]] && return
    say "install Rust 1.95 or later first, with rustup"
    exit 1
}
