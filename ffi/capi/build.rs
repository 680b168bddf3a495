//! Gives the shared library its soname, whose number changes only if the ABI breaks.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libverbring.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
