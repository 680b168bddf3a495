# shellcheck shell=bash disable=SC2154 # Source it after c.sh, which sets the variables.
# Runs the two example servers. A LINK is an address, in which NAME stands for a name of its own.

# drains PLACE sends SIGTERM to that server, which has to end well.
drains() {
    kill "${servers[$1]}"
    wait "${servers[$1]}" || fail "a server ended with status $?: $(<"$scratch/server-$1")"
    grep -qx drained "$scratch/server-$1" || fail "a server did not drain: $(<"$scratch/server-$1")"
}

# gateway_serves LINK BUILD REPLICA GATEWAY... starts a replica beside the one given, which counts
# twice, and kills it.
gateway_serves() {
    local doomed=${#servers[@]} gateway=$((${#servers[@]} + 1)) lost
    start "$2/echo-server" "${1/NAME/doomed}"
    lost=$address
    start "${@:4}" "${1/NAME/gateway}" "$lost" "$3" "$3"
    prints 'by all' "$2/echo-client" "$address" 'by all'
    kill -KILL "${servers[doomed]}"
    wait "${servers[doomed]}" 2>/dev/null || true
    prints 'by most' "$2/echo-client" "$address" 'by most'
    drains "$gateway"
    grep -q "^<4>lost a peer: .* peer=$lost$" "$scratch/server-$gateway" ||
        fail "the gateway did not log the loss of $lost: $(<"$scratch/server-$gateway")"
    grep -q '^verbring_client_submitted_total{.*} [1-9]' "$scratch/server-$gateway" ||
        fail "the gateway printed no metrics"
}

# chain_serves LINK BUILD
chain_serves() {
    local first=${#servers[@]} tail
    start "$2/chain" node "${1/NAME/tail}"
    tail=$address
    start "$2/chain" node "${1/NAME/middle}" "$address"
    start "$2/chain" node "${1/NAME/head}" "$address"
    prints '50 values written and read back' "$2/chain" check "$address" "$tail"
    for node in 2 1 0; do drains $((first + node)); done
}
