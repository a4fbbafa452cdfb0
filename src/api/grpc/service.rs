//! The calls of `inference.GRPCInferenceService`.

use std::sync::Arc;

use prost::Message;
use tonic::{Request, Response, Status};

use super::{
    proto::{
        grpc_inference_service_server::GrpcInferenceService,
        model_metadata_response::TensorMetadata, repository_index_response::ModelIndex, *,
    },
    tensors,
};
use crate::{
    api::{Shared, call::Call, exchange, v2},
    error::{Error, Kind},
    registry::Listing,
};

pub struct Service(pub Shared);

type Reply<T> = Result<Response<T>, Status>;

fn open<T>(request: Request<T>) -> Result<(Arc<Call>, T), Error> {
    let call = request.extensions().get::<Arc<Call>>().cloned();
    Ok((
        call.ok_or_else(|| Error::new(Kind::Internal, "the call has no id"))?,
        request.into_inner(),
    ))
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Triton has the model's name in the second field, and KServe in the first.
fn name_in([first, second]: [String; 2]) -> String {
    if second.is_empty() { first } else { second }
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
        let extensions = v2::EXTENSIONS.map(String::from).into();
        Ok(ServerMetadataResponse {
            name: v2::SERVER_NAME.into(),
            version: v2::VERSION.into(),
            extensions,
        }
        .into())
    }

    async fn model_metadata(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> Reply<ModelMetadataResponse> {
        let (call, ModelMetadataRequest { name, version }) = open(request)?;
        let found = exchange::resolve(&self.0, &call, &name, given(&version)).await?;
        let v2::Metadata { name, versions, platform, inputs, outputs } =
            v2::metadata(&self.0, &call, found).await?;
        let port = |v2::Port { name, datatype, shape }| TensorMetadata {
            name,
            datatype: datatype.into(),
            shape,
        };
        let [inputs, outputs] =
            [inputs, outputs].map(|ports| ports.into_iter().map(port).collect());
        Ok(ModelMetadataResponse { name, versions, platform: platform.into(), inputs, outputs }
            .into())
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        let (state, (call, message)) = (&self.0, open(request)?);
        given(&message.id).into_iter().for_each(|id| _ = call.body_id.set(id.to_owned()));
        let found =
            exchange::resolve(state, &call, &message.model_name, given(&message.model_version))
                .await?;
        call.model.get_or_init(|| found.0.clone());
        let (size, room) = (message.encoded_len(), call.room.clone());
        let (body, json_length) =
            state.pool.admit(size, || (tensors::to_body(message), room).0).await?;
        let whole = v2::infer(state, &call, found, body, Ok(Some(json_length))).await?;
        Ok(tensors::from_body(whole)?.into())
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
        let index = self.0.registry.index(request.into_inner().ready).await?;
        Ok(RepositoryIndexResponse { models: index.into_iter().map(entry).collect() }.into())
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> Reply<RepositoryModelLoadResponse> {
        let RepositoryModelLoadRequest { repository_name, model_name, parameters } =
            request.into_inner();
        let model_name = name_in([repository_name, model_name]);
        v2::load(&self.0, &model_name, parameters.keys()).await?;
        Ok(RepositoryModelLoadResponse { model_name, is_loaded: true }.into())
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelUnloadRequest>,
    ) -> Reply<RepositoryModelUnloadResponse> {
        let RepositoryModelUnloadRequest { repository_name, model_name, .. } = request.into_inner();
        let model_name = name_in([repository_name, model_name]);
        v2::unload(&self.0, &model_name).await?;
        Ok(RepositoryModelUnloadResponse { model_name, is_unloaded: true }.into())
    }
}
