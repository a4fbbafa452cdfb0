"""examples/kserve, against KServe's own models, and run in Docker as KServe would run it."""

import asyncio
import re

import kserve.models
import kubernetes.client
import pytest
import torch
import yaml
from kubernetes.utils import parse_quantity
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from support import decoders, models, s3
from support.containers import TIME_TO_BUILD, address_of, as_flags, docker, events_of, when_ready
from support.models import assert_close, expected
from support.server import ROOT, Client, answer, together, v2_outputs, wait_until

pytestmark = TIME_TO_BUILD

FOLDER = ROOT / "examples/kserve"
# Without it, berth warns that it cannot warm a scripted model.
SIGNATURE = 'inputs = [{ name = "input", datatype = "FP32", shape = [-1, 3] }]'
PROBES = ["startup", "readiness", "liveness"]
SCALARS = {
    "str": (str,),
    "int": (int,),
    "bool": (bool,),
    "object": (str, int),
    "V1beta1MetricQuantity": (str,),
}


def load(name):
    return list(yaml.safe_load_all((FOLDER / name).read_text()))


def validate(value, kind, path=""):
    """The models' own deserialiser drops the fields that it does not know."""
    if kind in SCALARS:
        assert type(value) in SCALARS[kind], f"{path} is not {kind}"
    elif items := re.fullmatch(r"list\[(.+)\]", kind, re.I):
        assert isinstance(value, list), f"{path} is not a list"
        for item in value:
            validate(item, items[1], f"{path}[]")
    elif entries := re.fullmatch(r"dict[(\[]str, (.+)[)\]]", kind, re.I):
        for key, item in value.items():
            validate(item, entries[1], f"{path}.{key}")
    else:
        model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
        fields = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        for key, item in value.items():
            assert key in fields, f"{path}.{key} is not a field of {kind}"
            validate(item, fields[key], f"{path}.{key}")


def validate_manifest(manifest):
    version = manifest["apiVersion"].removeprefix("serving.kserve.io/")
    if manifest["kind"] == "LLMInferenceService":
        # KServe's Python package has no model of the rest of its spec.
        assert manifest["spec"].keys() <= {"model", "replicas", "router", "template"}
        validate(manifest["spec"]["template"], "V1PodSpec")
    else:
        validate(manifest, version.capitalize() + manifest["kind"])


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_every_field_is_one_that_kserve_knows(name):
    for manifest in load(name):
        validate_manifest(manifest)


def test_a_misspelt_field_is_noticed():
    [runtime] = load("runtime.yaml")
    runtime["spec"]["containers"][0]["readinessProbe"]["httpGet"]["pth"] = "/"
    with pytest.raises(AssertionError, match=r"httpGet\.pth is not a field"):
        validate_manifest(runtime)


class Pod:
    """A service's container, merged with the runtime's, and started with `docker run`."""

    def __init__(self, name):
        [runtime], [self.service] = load("runtime.yaml"), load(name)
        self.name = self.service["metadata"]["name"]
        self.predictor, self.runtime = self.service["spec"]["predictor"], runtime["spec"]
        own = dict(self.predictor["model"])

        assert own.pop("runtime") == runtime["metadata"]["name"]
        assert own.pop("protocolVersion") in self.runtime["protocolVersions"]
        formats = [each["name"] for each in self.runtime["supportedModelFormats"]]
        assert own.pop("modelFormat")["name"] in formats
        self.secret, account = load("s3-access.yaml")
        assert own.pop("storageUri").startswith("s3://")
        assert self.predictor["serviceAccountName"] == account["metadata"]["name"]
        assert account["secrets"] == [{"name": self.secret["metadata"]["name"]}]

        [base] = self.runtime["containers"]
        # KServe appends arguments. The rest of its merge is a union while no field is in both.
        assert base.keys() & own.keys() <= {"args"}
        arguments = [each.replace("{{.Name}}", self.name) for each in base["args"]]
        self.container = base | own | {"args": arguments + own.get("args", [])}

    def run(self, start, image, downloaded, *options):
        """`downloaded` is what the init container would leave at /mnt/models."""
        spec = dict(self.container)
        assert spec.pop("name") == "kserve-container"
        del spec["image"]
        self.probes = {kind: spec.pop(f"{kind}Probe") for kind in PROBES}
        ports = {8080} | {port["containerPort"] for port in spec.pop("ports", [])}
        limits = spec.pop("resources")["limits"]
        flags = [
            *(f"--publish=127.0.0.1::{port}" for port in ports - {8080}),
            f"--cpus={parse_quantity(limits['cpu'])}",
            f"--memory={parse_quantity(limits['memory'])}",
            f"--volume={downloaded}:/mnt/models:ro",
            *self.mounts(spec.pop("volumeMounts")),
            *security_flags(dict(spec.pop("securityContext"))),
            *as_flags(self.environment(spec.pop("envFrom", []), spec.pop("env", []))),
        ]
        arguments = spec.pop("args")
        assert not spec, "these fields would go untested"

        self.id, address = start(*flags, *options, image, *arguments)
        client = when_ready(self.id, address)
        assert [self.probe(kind) for kind in PROBES] == [200, 200, 200]
        wait_until(lambda: "ready" in [event["message"] for event in events_of(self.id)])
        assert not [event["message"] for event in events_of(self.id) if event["level"] != "INFO"]
        return client

    def mounts(self, mounts):
        for mount in mounts:
            assert {"name": mount["name"], "emptyDir": {}} in self.runtime["volumes"]
            yield f"--tmpfs={mount['mountPath']}"

    def environment(self, sources, variables):
        found = {"INFERENCE_SERVICE_NAME": self.name, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        for source in sources:
            assert source == {"secretRef": {"name": self.secret["metadata"]["name"]}}
            found |= {key: s3.CREDENTIALS[key] for key in self.secret["stringData"]}
        return found | {variable["name"]: variable["value"] for variable in variables}

    def get(self, port, path):
        return Client(address_of(self.id, port)).get(path)

    def probe(self, kind):
        return self.get(**self.probes[kind]["httpGet"]).status_code


def security_flags(context):
    assert context.pop("runAsNonRoot") and context["runAsUser"] > 0
    yield f"--user={context.pop('runAsUser')}"
    yield f"--read-only={context.pop('readOnlyRootFilesystem')}"
    escalates = context.pop("allowPrivilegeEscalation")
    yield f"--security-opt=no-new-privileges={not escalates}"
    yield from (f"--cap-drop={each}" for each in context.pop("capabilities")["drop"])
    assert not context, "these fields would go untested"


def test_torchscript_answers_and_then_leaves_as_the_probes_expect(image, start, tmp_path):
    pod, rows = Pod("torchscript.yaml"), models.rows(2, 3)
    client = pod.run(start, image, models.save("lin", tmp_path / "model", SIGNATURE))
    assert_close(v2_outputs(client.infer({"x": rows}, pod.name))["output_0"], expected("lin", rows))
    reply = client.post(f"/v1/models/{pod.name}:predict", json={"instances": rows.tolist()})
    assert_close(answer(reply)["predictions"], expected("lin", rows))
    scrape = {key.split("/")[1]: value for key, value in pod.runtime["annotations"].items()}
    assert "berth_requests_total" in pod.get(**scrape).text

    docker("kill", "--signal=TERM", pod.id)
    wait_until(lambda: pod.probe("readiness") == 503)
    assert pod.probe("liveness") == 200


def test_grpc_answers_on_the_port_of_that_name(image, start, tmp_path):
    pod, rows = Pod("grpc.yaml"), models.rows(2, 3)
    pod.run(start, image, models.save("lin", tmp_path / "model", SIGNATURE))
    [port] = [port["containerPort"] for port in pod.container["ports"] if port["name"] == "grpc"]
    tensor = kserve.InferInput("x", list(rows.shape), "FP32")
    tensor.set_data_from_numpy(rows)

    async def infer():
        async with kserve.InferenceGRPCClient(address_of(pod.id, port)) as client:
            return await client.infer(kserve.InferRequest(pod.name, [tensor]))

    [output] = asyncio.run(infer()).outputs
    assert_close(output.as_numpy(), expected("lin", rows))


def test_adapters_come_from_s3_with_the_secret(image, store, network, start, tmp_path):
    pod, (client, _) = Pod("adapters.yaml"), store
    [(bucket, prefix)] = re.findall(
        r"--adapters=s3://([^/]+)/(\S+)", " ".join(pod.container["args"])
    )
    adapted = decoders.save_adapter(tmp_path / "support")
    client.create_bucket(Bucket=bucket)
    for file in (tmp_path / "support").iterdir():
        client.upload_file(file, bucket, f"{prefix}/support/{file.name}")
    # transformers writes its weights for their owner alone; the init container does not.
    for file in decoders.save(tmp_path / "base").iterdir():
        file.chmod(0o644)

    # Only the server's address is added: the credentials have to come from the manifest.
    minio = [f"--network={network}", "--env=AWS_ENDPOINT_URL=http://s3:9000"]
    server = pod.run(start, image, tmp_path / "base", *minio)
    texts = set()
    for name, reference in (("support", adapted), (pod.name, decoders.model())):
        body = {"text_input": "How is", "parameters": {"max_tokens": 8}}
        texts.add(
            text := answer(server.post(f"/v2/models/{name}/generate", json=body))["text_output"]
        )
        assert text == decoders.greedy(reference, "How is", 8)
    assert len(texts) == 2


def test_an_llm_inference_service_has_what_its_router_asks_for(image, start, tmp_path):
    [service] = load("llm.yaml")
    name, [spec] = service["spec"]["model"]["name"], service["spec"]["template"]["containers"]
    for file in decoders.save(tmp_path / "base").iterdir():
        file.chmod(0o644)
    # What KServe's own template adds.
    pod = ["--read-only", "--tmpfs=/tmp", "--cap-drop=ALL", "--env=HOME=/home"]
    pod += [f"--volume={tmp_path}/base:/mnt/models:ro"]
    pod += [f"--user={spec['securityContext']['runAsUser']}", "--entrypoint", *spec["command"]]
    client = when_ready(*start(*pod, image, *spec["args"], port=8000))
    assert client.get("/health").ok
    body = {"model": name, "prompt": "How is", "max_tokens": 8, "temperature": 0}
    [choice] = answer(client.post("/v1/completions", json=body))["choices"]
    assert choice["text"] == decoders.greedy(decoders.model(), "How is", 8)
    for gauge in "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc":
        assert f"vllm:{gauge}{{" in client.get("/metrics").text


class Sluggish(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        end = torch.ops.prim.TimePoint() + 100_000_000
        while torch.ops.prim.TimePoint() < end:
            pass
        return x * 2


def test_the_scaling_query_names_a_series_that_follows_the_queue(image, start, tmp_path):
    pod = Pod("autoscaling.yaml")
    settings = 'batching = "off"\ninputs = [{ name = "x", datatype = "FP32", shape = [-1, 1] }]'
    folder = models.save(torch.jit.script(Sluggish()), tmp_path / "model", settings)
    client = pod.run(start, image, folder)
    [metric] = pod.predictor["autoScaling"]["metrics"]
    [(name, selector)] = re.findall(r"(\w+)\{(.*)\}", metric["external"]["metric"]["query"])
    labels = dict(re.findall(r'(\w+)="(.*?)"', selector))
    target = int(metric["external"]["target"]["value"])
    annotations = pod.service["metadata"]["annotations"]
    address = address_of(pod.id, annotations["prometheus.io/port"])

    def depth():
        page = Client(address).get(annotations["prometheus.io/path"]).text
        samples = [
            each for family in text_string_to_metric_families(page) for each in family.samples
        ]
        [found] = [
            each.value
            for each in samples
            if each.name == name and labels.items() <= each.labels.items()
        ]
        return found

    assert labels and depth() == 0
    callers = [lambda: answer(client.invoke([[1.5]]))] * 2 * target
    *answers, _ = together([*callers, lambda: wait_until(lambda: depth() > target, 10)])
    assert answers == [[[3.0]]] * len(callers) and depth() == 0
