//! The calls of `inference.GRPCInferenceService`.

use std::sync::Arc;

use berth_core::error;
use berth_serve::{App, RequestContext, dispatch::Target, registry::Listing};
use futures_util::stream::Empty;
use prost::Message;
use tonic::{Request, Response, Status, Streaming, codegen::http::HeaderMap};

use super::{
    proto::{
        grpc_inference_service_server::GrpcInferenceService,
        model_metadata_response::TensorMetadata, repository_index_response::ModelIndex, *,
    },
    status::status_of,
};
use crate::{access, v2};

pub struct Service(pub Arc<App>);

type Reply<T> = Result<Response<T>, Status>;

fn open<T>(request: Request<T>) -> Result<(Arc<RequestContext>, T), Status> {
    let context = request.extensions().get::<Arc<RequestContext>>().cloned();
    Ok((context.ok_or_else(|| Status::internal("the call has no id"))?, request.into_inner()))
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Triton has the model's name in the second field, and KServe in the first.
fn name_in(first: String, second: String) -> String {
    if second.is_empty() { first } else { second }
}

pub fn adapter_in(headers: &HeaderMap) -> Option<String> {
    access::header_text(headers.get(access::ADAPTER)?.as_bytes()).map(String::from)
}

pub async fn target_of(
    context: Arc<RequestContext>,
    message: &ModelInferRequest,
    adapter: Option<String>,
) -> error::Result<Arc<Target>> {
    if let Some(id) = given(&message.id) {
        context.note_body_id(id.to_owned());
    }
    let mut target =
        Target::named(context, &message.model_name, given(&message.model_version)).await?;
    if let Some(name) = adapter {
        target.name_adapter(name)?;
    }
    Ok(Arc::new(target))
}

pub async fn infer(
    target: Arc<Target>,
    message: ModelInferRequest,
) -> error::Result<ModelInferResponse> {
    let size = message.encoded_len();
    target.within_deadline(target.answer(size, || Ok(v2::Infer(message)))).await
}

#[tonic::async_trait]
impl GrpcInferenceService for Service {
    async fn server_live(&self, _: Request<ServerLiveRequest>) -> Reply<ServerLiveResponse> {
        Ok(ServerLiveResponse { live: self.0.health.live().is_ok() }.into())
    }

    async fn server_ready(&self, _: Request<ServerReadyRequest>) -> Reply<ServerReadyResponse> {
        Ok(ServerReadyResponse { ready: self.0.health.ready().is_ok() }.into())
    }

    async fn model_ready(&self, request: Request<ModelReadyRequest>) -> Reply<ModelReadyResponse> {
        let ModelReadyRequest { name, version } = request.into_inner();
        let ready =
            self.0.registry.check_known(&name, given(&version)).and(self.0.health.ready()).is_ok();
        Ok(ModelReadyResponse { ready }.into())
    }

    async fn server_metadata(
        &self,
        _: Request<ServerMetadataRequest>,
    ) -> Reply<ServerMetadataResponse> {
        Ok(Response::new(ServerMetadataResponse {
            name: v2::SERVER_NAME.into(),
            version: v2::VERSION.into(),
            extensions: v2::EXTENSIONS.map(String::from).into(),
        }))
    }

    async fn model_metadata(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> Reply<ModelMetadataResponse> {
        let (context, ModelMetadataRequest { name, version }) = open(request)?;
        let v2::Metadata { name, versions, platform, inputs, outputs } =
            v2::metadata(&context, &name, given(&version)).await.map_err(status_of)?;
        let tensor = |v2::TensorMetadata { name, datatype, shape }| TensorMetadata {
            name,
            datatype: datatype.into(),
            shape,
        };
        let inputs = inputs.into_iter().map(tensor).collect();
        let outputs = outputs.into_iter().map(tensor).collect();
        let platform = platform.into();
        Ok(ModelMetadataResponse { name, versions, platform, inputs, outputs }.into())
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        let adapter = adapter_in(request.metadata().as_ref());
        let (context, message) = open(request)?;
        let answer = async { infer(target_of(context, &message, adapter).await?, message).await };
        answer.await.map(Response::new).map_err(status_of)
    }

    type ModelStreamInferStream = Empty<Result<ModelStreamInferResponse, Status>>;

    async fn model_stream_infer(
        &self,
        _: Request<Streaming<ModelInferRequest>>,
    ) -> Reply<Self::ModelStreamInferStream> {
        Err(Status::internal("the gate answers this call, since it admits each message"))
    }

    async fn model_config(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> Reply<ModelConfigResponse> {
        let (context, ModelMetadataRequest { name, version }) = open(request)?;
        let config =
            v2::triton::config(&context, &name, given(&version)).await.map_err(status_of)?;
        let config = berth_config::triton::to_protobuf(&config).map_err(Status::internal)?;
        Ok(ModelConfigResponse { config: config.into() }.into())
    }

    async fn model_statistics(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> Reply<ModelStatisticsResponse> {
        use model_statistics_response::{Duration, Stages, Statistics};
        let ModelMetadataRequest { name, version } = request.into_inner();
        let all =
            v2::triton::statistics(&self.0, given(&name), given(&version)).map_err(status_of)?;
        let spent = |v2::triton::Spent { count, ns }| Some(Duration { count, ns });
        let entry = |of_model: v2::triton::Statistics| Statistics {
            name: of_model.name,
            version: of_model.version,
            inference_count: of_model.inference_count,
            execution_count: of_model.execution_count,
            inference_stats: Some(Stages {
                success: spent(of_model.inference_stats.success),
                fail: spent(of_model.inference_stats.fail),
                queue: spent(of_model.inference_stats.queue),
                compute_input: spent(of_model.inference_stats.compute_input),
                compute_infer: spent(of_model.inference_stats.compute_infer),
                compute_output: spent(of_model.inference_stats.compute_output),
            }),
        };
        Ok(ModelStatisticsResponse { model_stats: all.into_iter().map(entry).collect() }.into())
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> Reply<RepositoryIndexResponse> {
        let entry = |Listing { name, version, state, reason }| ModelIndex {
            name,
            version: version.unwrap_or_default(),
            state: state.into(),
            reason,
        };
        let index = self.0.registry.index(request.into_inner().ready).await.map_err(status_of)?;
        Ok(RepositoryIndexResponse { models: index.into_iter().map(entry).collect() }.into())
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> Reply<RepositoryModelLoadResponse> {
        let (context, RepositoryModelLoadRequest { repository_name, model_name, parameters }) =
            open(request)?;
        let model_name = name_in(repository_name, model_name);
        v2::load(&context, &model_name, parameters.keys().next()).await.map_err(status_of)?;
        Ok(RepositoryModelLoadResponse { model_name, is_loaded: true }.into())
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelUnloadRequest>,
    ) -> Reply<RepositoryModelUnloadResponse> {
        let (context, RepositoryModelUnloadRequest { repository_name, model_name, .. }) =
            open(request)?;
        let model_name = name_in(repository_name, model_name);
        v2::unload(&context, &model_name).await.map_err(status_of)?;
        Ok(RepositoryModelUnloadResponse { model_name, is_unloaded: true }.into())
    }
}
