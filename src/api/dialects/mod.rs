//! A module for each dialect, which owns its routes, its errors and its health.

mod adapters;
mod anthropic;
mod kserve_v1;
mod kserve_v2;
mod multi_model;
mod openai;
mod operations;
mod sagemaker;

use crate::http::Routes;

/// The router tries them in order, so inference comes first.
pub fn routes() -> Routes {
    let mut all = Routes::default();
    all.section("SageMaker", sagemaker::routes);
    all.section("KServe v2", kserve_v2::routes);
    all.section("KServe v1", kserve_v1::routes);
    all.section("Anthropic", anthropic::routes);
    all.section("OpenAI", openai::routes);
    all.section("SageMaker multi-model", multi_model::routes);
    all.section("Adapters", adapters::routes);
    all.section("Operations", operations::routes);
    all
}
