//! Compiles the C++ shim.

use std::{env, path::PathBuf};

fn main() {
    for file in ["shim.h", "shim.cpp", "shim_gpu.cpp"] {
        println!("cargo::rerun-if-changed={file}");
    }
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let has_library = |folder: &PathBuf| folder.join("lib/libtorch_cpu.so").exists();
    let Some(libtorch) = env::var_os("LIBTORCH").map(PathBuf::from).filter(has_library) else {
        println!(
            "cargo::error=libtorch is missing: set LIBTORCH to the torch folder of `pip install torch==2.15.0`"
        );
        println!("cargo::error=in a checkout, `make build` and `make install` fetch it for you");
        return;
    };
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .flag("-isystem")
        .flag(libtorch.join("include"))
        .files(["shim.cpp", "shim_gpu.cpp"])
        .compile("berth_shim");
}
