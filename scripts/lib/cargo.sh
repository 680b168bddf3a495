# shellcheck shell=bash
# What scripts ask of cargo, from the repository's root.

target_directory() {
    cargo metadata --format-version 1 --no-deps | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# For a check that runs what is in target/debug, so that it never tests an older build.
build_debug() {
    cargo build --quiet --workspace --all-features --locked --all-targets
}

workspace_version() {
    sed -n '/^\[workspace.package\]/,/^$/s/^version = "\(.*\)"/\1/p' Cargo.toml
}

# some_pass COMMAND... runs a test program, and fails too if its filter names no test.
some_pass() {
    "$@" | awk '{ print; fflush() } /^test result: ok. [1-9]/ { ran = 1 } END { if (!ran) print "no test passed"; exit !ran }'
    ((PIPESTATUS[0] == 0 && PIPESTATUS[1] == 0))
}
