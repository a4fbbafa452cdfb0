//! A module for each dialect, which owns its routes, its errors and its health.

mod adapters;
mod anthropic;
mod hugging_face;
mod kserve_v1;
mod kserve_v2;
mod multi_model;
mod openai;
mod operations;
mod sagemaker;
mod status;
mod torchserve;
mod triton;
mod vllm;

use berth_config::Like;

use crate::http::Routes;

/// The router tries them in order, so inference comes first, but for a server that is to have its
/// own replies at one of berth's paths.
pub fn routes(like: Option<Like>) -> Routes {
    let mut all = Routes::default();
    all.like = like;
    all.section("Triton", triton::routes_first);
    all.section("TGI and TEI", hugging_face::routes_first);
    all.section("SageMaker", sagemaker::routes);
    all.section("KServe v2", kserve_v2::routes);
    all.section("KServe v1", kserve_v1::routes);
    all.section("Anthropic", anthropic::routes);
    all.section("OpenAI", openai::routes);
    all.section("Triton", triton::routes);
    all.section("vLLM", vllm::routes);
    all.section("TGI and TEI", hugging_face::routes);
    all.section("SageMaker multi-model", multi_model::routes);
    all.section("Adapters", adapters::routes);
    all.section("Operations", status::routes);
    all.section("Operations", operations::routes);
    all
}

pub fn management(_: Option<Like>) -> Routes {
    let mut all = Routes::default();
    all.section("TorchServe", torchserve::routes);
    all
}

pub fn metrics(_: Option<Like>) -> Routes {
    let mut all = Routes::default();
    all.section("Operations", operations::metrics_route);
    all
}
