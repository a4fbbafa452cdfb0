//! Compiles the C++ shim and the gRPC service, and records where the binary finds libtorch.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    link_libtorch();
    println!("cargo::rerun-if-changed=src/api/grpc/inference.proto");
    let descriptors = protox::compile(["inference.proto"], ["src/api/grpc"])?;
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("inference.bin"),
        descriptors.encode_to_vec(),
    )?;
    Ok(tonic_prost_build::configure().build_client(false).bytes(".").compile_fds(descriptors)?)
}

fn link_libtorch() {
    println!("cargo::rerun-if-changed=src/engine/shim.cpp");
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
        .file("src/engine/shim.cpp")
        .compile("berth_shim");
    // Beside an installed binary first, so that a packed copy never reaches back to the build.
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib/berth");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", libtorch.join("lib").display());
}
