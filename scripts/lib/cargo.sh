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
