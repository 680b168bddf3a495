# shellcheck shell=bash
# For scripts that build and run C programs. Source it from the repository's root: it makes
# $scratch, and removes that and stops the servers on exit.
. scripts/lib/cargo.sh

scratch=$(mktemp -d)
servers=()
trap 'kill "${servers[@]}" 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Makes compile, and the programs that it builds, use the library under this prefix.
use_prefix() {
    export PKG_CONFIG_PATH=$1/lib/pkgconfig LD_LIBRARY_PATH=$1/lib
}

# Installs the debug build in $scratch/prefix, and sets $build.
install_debug_build() {
    build_debug
    build=$(target_directory)/debug
    scripts/install-to "$scratch/prefix" "$build" >/dev/null
    use_prefix "$scratch/prefix"
}

# compile SOURCE [FLAG...] builds $scratch/NAME from NAME.c.
compile() {
    local flags
    read -ra flags < <(pkg-config --cflags --libs verbring)
    cc -std=c99 -pedantic -Wall -Wextra -Werror -O2 -g -pthread "$@" "${flags[@]}" \
        -o "$scratch/$(basename "$1" .c)"
}

# start COMMAND... runs a server until it says that it is listening, and sets $address.
start() {
    local log=$scratch/server-${#servers[@]}
    : >"$log"
    "$@" >"$log" 2>&1 &
    servers+=($!)
    for _ in {1..1200}; do
        address=$(sed -n 's/.*listening on //p' "$log")
        [[ -z $address ]] || return 0
        kill -0 $! 2>/dev/null || break
        sleep 0.05
    done
    fail "$* did not start: $(<"$log")"
}

# Sets $daemon to the socket of a new daemon.
start_daemon() {
    daemon=$scratch/daemon.sock
    start "$build/verbring" daemon --socket "$daemon" --idle sleep
}

# prints EXPECTED COMMAND...
prints() {
    local output
    output=$(timeout 200 "${@:2}") || fail "${*:2} failed with status $?"
    [[ $output == "$1" ]] || fail "${*:2} printed ${output@Q}, not ${1@Q}"
    echo "ok: ${*:2}" | sed "s|$scratch/||g"
}
