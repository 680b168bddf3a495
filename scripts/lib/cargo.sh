# shellcheck shell=bash
# What scripts ask of cargo, from the repository's root.

target_directory() {
    cargo metadata --format-version 1 --no-deps | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# So that no check runs an older build. Naming a test keeps the features of the tests, and so their crates.
build_program() {
    cargo build --quiet --workspace --all-features --locked --bin "$1" --test conformance
}

workspace_version() {
    sed -n '/^\[workspace.package\]/,/^$/s/^version = "\(.*\)"/\1/p' Cargo.toml
}
