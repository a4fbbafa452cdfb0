//! The code that is generated from `inference.proto`.

#![allow(clippy::enum_variant_names)]

tonic::include_proto!("inference");

pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("inference");
