//! Records where the binary finds libtorch and ONNX Runtime.

fn main() {
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    // The engine's build says what to do when it is missing.
    let libtorch = std::env::var("LIBTORCH").unwrap_or_default();
    // Beside an installed binary first, so that a packed copy never reaches back to the build.
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib/berth");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}/lib");
    println!("cargo::rerun-if-env-changed=ONNXRUNTIME");
    if let Ok(folder) = std::env::var("ONNXRUNTIME") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
}
