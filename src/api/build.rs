//! Compiles the gRPC service.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=grpc/inference.proto");
    let descriptors = protox::compile(["inference.proto"], ["grpc"])?;
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(folder.join("inference.bin"), descriptors.encode_to_vec())?;
    Ok(tonic_prost_build::configure().build_client(false).bytes(".").compile_fds(descriptors)?)
}
