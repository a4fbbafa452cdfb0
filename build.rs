//! Compiles the C++ shim, and records where the binary finds libtorch.

use std::{env, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=src/engine/shim.cpp");
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let Some(libtorch) = env::var_os("LIBTORCH").map(PathBuf::from) else {
        println!("cargo::error=LIBTORCH is not set: run `make build`, which fetches libtorch");
        return;
    };
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .flag("-isystem")
        .flag(libtorch.join("include"))
        .file("src/engine/shim.cpp")
        .compile("berth_shim");
    // Beside an installed binary first, so that a packed copy never reaches back to the build.
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib/berth");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", libtorch.join("lib").display());
}
