# shellcheck shell=bash
# Sourced by the scripts beside it: a scratch folder, and servers that end with the script.

program=${BLOCKSTORE:-${CARGO_TARGET_DIR:-target}/debug/verbring-blockstore}
# /tmp is often memory, and the objects should be on real storage.
work=$(mktemp -d "${BLOCKSTORE_DIR:-/var/tmp}/blockstore.XXXXXX")
servers=()
(umask 077 && head -c 32 /dev/urandom | base64 >"$work/secret")

fail() {
    echo "blockstore: $*" >&2
    exit 1
}

need() {
    for tool; do
        command -v "$tool" >/dev/null && continue
        echo "blockstore: $tool is missing; run scripts/install" >&2
        exit 77
    done
}

# Stops the newest first, frozen or not, and fails unless all stop cleanly.
stop_servers() {
    local pid status=0
    for pid in "${servers[@]}"; do
        { kill "$pid" && kill -CONT "$pid"; } 2>/dev/null || true
        wait "$pid" || status=1
    done
    servers=()
    return "$status"
}

trap 'stop_servers || true; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

# start ARGUMENT...: runs a server, and sets `listening` to its address.
start() {
    local line
    rm -f "$work/ready" && mkfifo "$work/ready"
    "$program" "$@" --secret-file "$work/secret" >"$work/ready" &
    servers=("$!" "${servers[@]}")
    read -r line <"$work/ready" || fail "the $1 did not start"
    listening=${line#listening on }
}

# start_cluster TRANSPORT SIZE: three nodes and a gateway. Sets `uri`, and `nodes` to their addresses.
start_cluster() {
    local node address
    nodes=()
    for node in a b c; do
        case $1 in
        shm) address=shm://${work##*/}-$node ;;
        tcp) address=tcp://127.0.0.1:0 ;;
        rdma://*) address=$1:0 ;;
        *) fail "${1@Q} is not a transport; use shm, tcp or rdma://IP" ;;
        esac
        start node --listen "$address" --dir "$work/${1%%:*}-$node"
        nodes+=("$listening")
    done
    start nbd --nodes "$(IFS=, && echo "${nodes[*]}")" --create --copies 3 --disk demo --size "$2" \
        --socket "$work/${1%%:*}.sock"
    # shellcheck disable=SC2034 # for the script that sourced this
    uri="nbd+unix:///demo?socket=$listening"
}
