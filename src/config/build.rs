//! Compiles the schema of Triton's `config.pbtxt`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=triton/model_config.proto");
    let descriptors = protox::compile(["model_config.proto"], ["triton"])?;
    let file = PathBuf::from(env::var("OUT_DIR")?).join("model_config.bin");
    Ok(fs::write(file, descriptors.encode_to_vec())?)
}
