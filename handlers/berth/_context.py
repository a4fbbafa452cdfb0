"""TorchServe's context, which its handlers get and SageMaker's hooks may ask for."""

from typing import Any

from . import Request, Response
from ._dialect import Setup
from ._metrics import Metrics


class Headers(dict[str, Any]):
    """Under the spelling that clients use, and found under any."""

    def __init__(self, request: Request) -> None:
        super().__init__((_spelling(name), value) for name, value in request.headers.items())

    def __missing__(self, name: str) -> Any:
        if _spelling(name) == name:
            raise KeyError(name)
        return self[_spelling(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(_spelling(str(name)))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name) or super().get(_spelling(name), default)


def _spelling(name: str) -> str:
    return name.title().replace("Sagemaker", "SageMaker")


class Processor:
    """One request's headers, and what the handler has set on its response."""

    __slots__ = ("headers", "phrase", "request", "sent", "status")

    def __init__(self, request: Request) -> None:
        self.request, self.status = request, 200
        self.phrase: str | None = None
        self.headers: dict[str, str] = {}
        self.sent: Headers | None = None

    def get_request_properties(self) -> Headers:
        if self.sent is None:
            self.sent = Headers(self.request)
        return self.sent

    def get_request_property(self, key: str) -> Any:
        # TorchServe gives the type of a raw body in this way too.
        if key == "body":
            return {"content-type": self.request.headers.get("content-type", "")}
        return self.request.headers.get(key.lower())

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self.status, self.phrase = code, reason_phrase

    def get_response_status_code(self) -> int:
        return self.status

    def get_response_status_phrase(self) -> str | None:
        return self.phrase

    def add_response_property(self, key: str, value: str) -> None:
        self.headers[key.lower()] = value

    def get_response_headers(self) -> dict[str, str]:
        return self.headers

    def get_response_header(self, key: str) -> str | None:
        return self.headers.get(key.lower())

    def response(self, body: Any, content_type: str | None = None) -> Response:
        return Response(body, content_type, self.status or 200, self.headers)


class Context:
    def __init__(self, setup: Setup, manifest: Any = None, model_yaml_config: Any = None) -> None:
        self.model_name, self.metrics = setup.name, Metrics(setup.name)
        self.manifest = manifest or {"model": {"modelName": setup.name}}
        self.model_yaml_config = model_yaml_config or {}
        self.system_properties = {
            "model_dir": setup.weights,
            "gpu_id": 0 if setup.has_gpu else None,
            "batch_size": setup.batch_size,
            "server_name": "berth",
            "server_version": "0.12.0",
            "limit_max_image_pixels": True,
        }
        self.request_processor: list[Processor] = []
        self.request_ids: dict[int, str] = {}
        self.stopping_criteria = None

    def show(self, processors: list[Processor]) -> None:
        self.request_processor = processors
        self.request_ids = {index: each.request.id for index, each in enumerate(processors)}

    def get_request_id(self, idx: int = 0) -> str | None:
        return self.request_ids.get(idx)

    def get_request_header(self, idx: int, key: str) -> Any:
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> Headers:
        return self.request_processor[idx].get_request_properties()

    def get_sequence_id(self, idx: int) -> Any:
        session = self.request_processor[idx].request.headers.get("x-amzn-sagemaker-session-id")
        return self.get_request_header(idx, "ts_request_sequence_id") or session

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self.request_processor[idx].add_response_property(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self.request_processor[idx].headers

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self.request_processor[idx].get_response_header("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self.request_processor:
            self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for processor in self.request_processor:
            processor.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        return self.request_processor[idx].status, self.request_processor[idx].phrase
