# shellcheck shell=bash
# Sourced by the scripts that install what they need.

say() { printf '==> %s\n' "$*" >&2; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Has cargo run tests and benchmarks as root, since they make network namespaces.
run_as_root_under_cargo() {
    [ "$(id -u)" = 0 ] && return
    local target
    target=$(rustc -vV | sed -n 's/^host: //p' | tr 'a-z-' 'A-Z_')
    export "CARGO_TARGET_${target}_RUNNER=sudo -E env PATH=$PATH:/usr/sbin:/sbin"
}

# need COMMAND:PACKAGE...: installs the packages of the commands that are missing.
need() {
    local pair missing=()
    for pair in "$@"; do
        PATH=$PATH:/usr/sbin:/sbin command -v "${pair%%:*}" > /dev/null || missing+=("${pair#*:}")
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
    command -v cargo > /dev/null && return
    say "install Rust 1.95 or later first, with rustup"
    exit 1
}
