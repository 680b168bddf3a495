//! Gives the shared library its soname, whose number changes only if the ABI breaks.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libverbring.so.0");
    // Some of its threads may outlive the last handle, so `dlclose` must not unmap their code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
