set positional-arguments

# List the recipes
default:
    @just --list --unsorted

# Install what is missing and run every lint, test and check; or only the named steps
test *STEPS:
    @scripts/test "$@"

# Run a command in a QEMU guest that has a Soft-RoCE device at 192.0.2.1
guest +COMMAND:
    @scripts/guest "$@"

# Run the conformance suite on the RDMA device that has this local IP address
test-nic ADDRESS:
    VERBRING_TEST_RDMA="$1" cargo test -p verbring --all-features --test conformance -- rdma/

# Generate ffi/sys's bindings again from rdma-core's headers
bindings:
    @scripts/bindings

# Serve a replicated disk from three nodes over shm, tcp or rdma://IP, and print commands to try
blockstore TRANSPORT="shm": _build-blockstore
    @BLOCKSTORE="${CARGO_TARGET_DIR:-target}/release/verbring-blockstore" examples/blockstore/scripts/demo "$1"

# Run fio against the block store and against nbdkit, for about a minute
blockstore-bench: _build-blockstore
    @BLOCKSTORE="${CARGO_TARGET_DIR:-target}/release/verbring-blockstore" examples/blockstore/scripts/bench

_build-blockstore:
    @cargo build --release -p verbring-blockstore

# Run the named rows, or all, in alternation with UCX, io_uring and the hardware's limits
compare *ROWS:
    @scripts/compare "$@"
