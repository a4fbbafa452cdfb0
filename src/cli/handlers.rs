//! The Python package in `handlers/`, which travels inside the binary. It is embedded in this last
//! crate, so that an edit to it rebuilds nothing else.

use berth_runtime::python::Package;

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../handlers/", $path)))),*]
    };
}

pub const FILES: Package = embed![
    "berth/__init__.py",
    "berth/_context.py",
    "berth/_dialect.py",
    "berth/_dialects/__init__.py",
    "berth/_dialects/causal_lm.py",
    "berth/_dialects/djl.py",
    "berth/_dialects/exported.py",
    "berth/_dialects/hugging_face_defaults.py",
    "berth/_dialects/own.py",
    "berth/_dialects/pipeline.py",
    "berth/_dialects/pipeline_batches.py",
    "berth/_dialects/pytorch_defaults.py",
    "berth/_dialects/sagemaker.py",
    "berth/_dialects/tabular.py",
    "berth/_dialects/torchserve.py",
    "berth/_frames.py",
    "berth/_hooks/__init__.py",
    "berth/_hooks/calls.py",
    "berth/_hooks/djl.py",
    "berth/_hooks/rolling_batch.py",
    "berth/_hooks/standards.py",
    "berth/_hooks/vllm.py",
    "berth/_hooks/worker.py",
    "berth/_metrics.py",
    "berth/_removed.py",
    "berth/_replies.py",
    "berth/_requirements.py",
    "berth/_state.py",
    "berth/_tensors.py",
    "berth/_values.py",
    "berth/_worker.py",
    "djl_python/__init__.py",
    "djl_python/encode_decode.py",
    "djl_python/input_parser.py",
    "djl_python/np_util.py",
    "djl_python/output_formatter.py",
    "djl_python/request_io.py",
];

#[cfg(test)]
mod tests {
    #[test]
    fn every_file_of_the_package_is_embedded() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("handlers");
        for entry in walkdir::WalkDir::new(&root).into_iter().flatten() {
            let name = entry.path().strip_prefix(&root).unwrap().to_string_lossy();
            assert!(
                !name.ends_with(".py") || super::FILES.iter().any(|(path, _)| *path == name),
                "{name}"
            );
        }
    }
}
