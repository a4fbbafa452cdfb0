//! Each kernel's source, beside the file that compiles it, launches it and checks it.

pub mod activation;
pub mod attention;
pub mod flash;
pub mod heads;
pub mod lora;
pub mod norm;
pub mod product;
pub mod rotation;
pub mod sampling;
#[cfg(test)]
mod tests;
