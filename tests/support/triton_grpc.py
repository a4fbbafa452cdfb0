"""Triton's gRPC client. Its messages have the names of KServe's, so they get their own pool."""

from unittest import mock

from google.protobuf import descriptor_pool

with mock.patch.object(descriptor_pool, "Default", return_value=descriptor_pool.DescriptorPool()):
    import tritonclient.grpc as triton
    from tritonclient.grpc import service_pb2 as messages
    from tritonclient.grpc import service_pb2_grpc as stubs
from tritonclient.utils import np_to_triton_dtype

__all__ = ["address_of", "connect", "infer", "messages", "stubs", "triton"]


def address_of(server):
    return server.events("ready")[0]["grpc_address"]


def connect(server):
    return triton.InferenceServerClient(address_of(server))


def infer(server, inputs, model="model", **options):
    tensors = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in inputs.items()
    ]
    with connect(server) as client:
        return client.infer(model, tensors, **options)
