set positional-arguments

# List the recipes
default:
    @{{quote(just_executable())}} --list --unsorted

# Install what is missing and run every lint, test and check; or only the named steps
test *STEPS:
    @scripts/test "$@"

# Run the lints and a part of the tests, as before each commit; it installs nothing
quick:
    @scripts/test --quick

# Run the examples of the last release, unchanged, with today's crate and C library
release-examples:
    @scripts/release-examples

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

# Install the commands, the C library, completions and manual pages under PREFIX
[no-cd]
install PREFIX:
    @{{ quote(justfile_directory()) }}/scripts/install-to "$1"

# Pack what `install` installs into a tarball in dist/
dist:
    @scripts/dist

# Generate verbring.h again from the C library's source
header:
    VERBRING_WRITE_HEADER=1 cargo test -p verbring-capi --test header

# Compare the cost of calls from Rust, from C and through Tokio
bench-bindings *ARGUMENTS:
    @scripts/bench-bindings "$@"

# Count what a call costs on verbs and shm, in the named cases or all; --bless keeps that as the baseline
instructions *CASES:
    @scripts/instructions "$@"

# Fuzz frames, handshakes, secrets, the tcp stream, paths and ring entries, all at once; or only the named targets
fuzz DURATION="60s" *TARGETS:
    @scripts/fuzz "$@"

# Report the lines that the fuzzers' inputs reach, for all targets or the named ones
fuzz-coverage *TARGETS:
    @scripts/fuzz --coverage "$@"

# Run the seeded simulation for a time (10m) or a count (10000seeds), optionally from a first seed
simulate DURATION *FIRST:
    @scripts/simulate "$@"

# Run one seed of the simulation, printing all that happens
replay SEED:
    @scripts/simulate --replay "$1"

# Plant known bugs in the verbs link, and see that the simulator catches each
mutants:
    @scripts/mutants

# Kill, freeze and restart real processes under a load that checks every byte
soak DURATION="60s":
    @cargo test --quiet -p verbring --test faults -- --soak "$1"

# Run the fault scenarios on Soft-RoCE, in two cabled guests
faults-guest *FILTER:
    @scripts/faults-guest "$@"
