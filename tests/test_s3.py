"""Models from a real S3 server."""

import json
import ssl
import subprocess
import tarfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import models, s3, sight
from support.models import assert_close, rows
from support.server import Process, answer, assert_refused, free_port

needs_minio = pytest.mark.skipif(not s3.MINIO, reason="moto does not check access; install MinIO")


class Bucket:
    def __init__(self, endpoint, folder):
        self.endpoint, self.folder = endpoint, folder
        self.client, self.name = s3.connect(endpoint), f"b{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.name)
        self.env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint}

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return self.url(key)

    def put_model(self, key, model):
        return self.put(key, (models.save(model, self.folder) / "model.pt").read_bytes())

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def through(self, proxy):
        return self.env | {"AWS_ENDPOINT_URL": proxy.url}

    def pass_on(self, request):
        request.forward(self.endpoint)


@pytest.fixture
def bucket(s3_endpoint, tmp_path):
    return Bucket(s3_endpoint, tmp_path / "upload")


def large_model(seed=0):
    """Three ranges long, and every byte counts towards its answer."""
    torch.manual_seed(seed)
    return torch.jit.script(torch.nn.Linear(2300, 2300))


def assert_serves(server, model):
    with torch.no_grad():
        wanted = model(torch.from_numpy(rows(1, 2300)))
    assert_close(answer(server.invoke(rows(1, 2300).tolist())), wanted, 1e-4)


def doubles(server):
    return answer(server.invoke([[1]])) == [[2]]


def ranges(proxy):
    return [headers["Range"] for headers in proxy.seen if headers["Range"]]


def test_an_archive_a_file_and_a_prefix(berth, bucket, tmp_path):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(models.save("InPlace", tmp_path / "mymodel"), "mymodel")
    packed = bucket.put("packed/model.tar.gz", (tmp_path / "model.tar.gz").read_bytes())
    file = bucket.put_model("a b+c/é/model.pt", "InPlace")
    bucket.put("a b+c/é/", b"")
    for url in (packed, bucket.url("packed"), file, bucket.url("a b+c/é/"), bucket.url("a b+c")):
        assert doubles(berth.serve(url, env=bucket.env)), url


def test_a_callers_link_to_an_image(berth, bucket, tmp_path):
    folder, [file, *_] = sight.save(tmp_path / "m", *sight.image_model("vit", True)), sight.files()
    server = berth.serve(folder, f"--allow-source={bucket.url('open')}", env=bucket.env)
    wanted = answer(server.invoke(file, "image/png"))
    assert answer(server.invoke({"inputs": bucket.put("open/a.png", file)})) == wanted
    assert_refused(
        server.invoke({"inputs": bucket.put("opener/a.png", file)}), 400, "--allow-source"
    )
    assert_refused(server.invoke({"inputs": bucket.url("open/gone.png")}), 400, "no such object")


def test_a_prefix_does_not_pull_in_its_neighbours(berth, bucket):
    bucket.put_model("a/1/model.pt", "InPlace")
    bucket.put_model("a/10/model.pt", "id")
    assert doubles(berth.serve(bucket.url("a/1"), env=bucket.env))
    assert len(list(berth.cache.rglob("model.pt"))) == 1


def test_a_listing_of_several_pages(berth, bucket):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: bucket.put(f"m/a/{number}.txt", b""), range(1010)))
    bucket.put_model("m/model.pt", "InPlace")
    assert doubles(berth.serve(bucket.url("m"), env=bucket.env))
    assert len(list(berth.cache.rglob("*.txt"))) == 1010


def test_what_is_not_there_is_named(berth, bucket):
    assert f"{bucket.url('nothing/')} is not an object" in berth.fails(
        bucket.url("nothing/"), env=bucket.env
    )
    assert "NoSuchBucket" in berth.fails("s3://no-such-bucket/model", env=bucket.env)
    closed = f"http://127.0.0.1:{free_port()}"
    assert closed in berth.fails(bucket.url("m"), env=bucket.env | {"AWS_ENDPOINT_URL": closed})


def test_ranges_are_fetched_at_once_and_survive_errors_and_cuts(berth, bucket):
    url, all_three = bucket.put_model("model.pt", model := large_model()), threading.Barrier(3)
    tries = {}

    def unreliable(request):
        if not request.headers["Range"]:
            return bucket.pass_on(request)
        end = request.headers["Range"].split("-")[1]
        tries[end] = tries.get(end, 0) + 1
        if tries[end] == 1:
            all_three.wait(30)
            request.reply(503)
        else:
            request.forward(bucket.endpoint, cut_at=100_000 if tries[end] == 2 else None)

    with s3.stand_in(unreliable) as proxy:
        server = berth.serve(url, env=bucket.through(proxy))
    assert_serves(server, model)
    assert list(tries.values()) == [3, 3, 3] and not all_three.broken
    assert "bytes=100000-8388607" in ranges(proxy), "a range resumes where it was cut"
    assert server.events("downloaded")


def test_an_object_that_is_replaced_midway_is_never_mixed(berth, bucket):
    url, lock, served = bucket.put_model("model.pt", large_model()), threading.Lock(), []
    replacement = large_model(seed=1)

    def replace_after_one_range(request):
        with lock:
            bucket.pass_on(request)
            if request.headers["Range"] and not served:
                served.append(bucket.put_model("model.pt", replacement))

    with s3.stand_in(replace_after_one_range) as proxy:
        server = berth.serve(url, env=bucket.through(proxy))
    assert_serves(server, replacement)
    assert server.warnings("changed during its download")


def test_a_cached_copy_is_reused_only_if_whole_and_unchanged(berth, bucket):
    url = bucket.put_model("model.pt", "InPlace")
    with s3.stand_in(bucket.pass_on) as proxy:

        def start():
            return berth.serve(url, env=bucket.through(proxy))

        assert doubles(start()) and doubles(start()) and len(ranges(proxy)) == 1
        [cached] = berth.cache.rglob("model.pt")
        cached.write_bytes(cached.read_bytes()[::-1])
        assert doubles(start()) and len(ranges(proxy)) == 2
        bucket.put_model("model.pt", "id")
        assert answer(start().invoke([[1]])) == [[1]]


def test_a_killed_download_shows_progress_and_leaves_nothing_that_is_reused(berth, bucket):
    url, release = bucket.put_model("model.pt", model := large_model()), threading.Event()

    def stall_after_one_range(request):
        if not (request.headers["Range"] or "bytes=0").startswith("bytes=0"):
            release.wait(60)
        bucket.pass_on(request)

    with s3.stand_in(stall_after_one_range) as proxy:
        first = berth.launch(url, "--http-port=0", env=bucket.through(proxy))
        s3.wait_until(lambda: first.events("downloaded 8MB of 20.2MB"))
        first.kill()
        assert "--load-timeout" in berth.fails(url, "--load-timeout=1s", env=bucket.through(proxy))
        release.set()
        assert_serves(berth.serve(url, env=bucket.through(proxy)), model)
    assert len(list((berth.cache / "sources-v1").iterdir())) == 1


def test_a_key_cannot_write_outside_the_cache(berth, bucket):
    listing = b"""<ListBucketResult><IsTruncated>false</IsTruncated>
        <Contents><Key>m/../../../../model.pt</Key><Size>1</Size></Contents></ListBucketResult>"""
    with s3.stand_in(lambda request: request.reply(200, listing)) as server:
        assert "outside" in berth.fails("s3://bucket/m/", env=bucket.through(server))


@needs_minio
def test_anonymous_access(berth, bucket):
    url, env = bucket.put_model("m/model.pt", "InPlace"), {"AWS_ENDPOINT_URL": bucket.endpoint}
    assert "no AWS credentials were found" in berth.fails(url, env=env)
    wrong = bucket.env | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    message = berth.fails(url, env=wrong)
    assert "SignatureDoesNotMatch" in message and "wrong-secret" not in message
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    statement["Resource"] = f"arn:aws:s3:::{bucket.name}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    assert doubles(berth.serve(url, env=env))
    assert doubles(berth.serve(url, env=wrong | {"awsAnonymousCredential": "true"}))


@needs_minio
@pytest.mark.parametrize("source", ["profile", "container", "web identity"])
def test_the_credential_chain(berth, bucket, tmp_path, source):
    import boto3

    keys = {"aws_access_key_id": s3.KEY, "aws_secret_access_key": s3.SECRET}
    sts = boto3.client("sts", "us-east-1", endpoint_url=bucket.endpoint, **keys)
    role = "arn:aws:iam::123456789012:role/serving"
    issued = sts.assume_role(RoleArn=role, RoleSessionName="test")["Credentials"]
    issued["Expiration"] = issued["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ")

    def issue(request):
        if b"WebIdentityToken=my-token" in request.body:
            fields = "".join(f"<{name}>{value}</{name}>" for name, value in issued.items())
            call = "AssumeRoleWithWebIdentity"
            result = f"<{call}Result><Credentials>{fields}</Credentials></{call}Result>"
            request.reply(200, f"<{call}Response>{result}</{call}Response>".encode())
        else:
            request.reply(200, json.dumps(issued | {"Token": issued["SessionToken"]}).encode())

    (tmp_path / "token").write_text("my-token")
    (tmp_path / "profiles").write_text("[mine]\n" + "".join(f"{k}={v}\n" for k, v in keys.items()))
    with s3.stand_in(issue) as issuer:
        env = {
            "profile": {
                "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "profiles",
                "AWS_PROFILE": "mine",
            },
            "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": issuer.url},
            "web identity": {
                "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token",
                "AWS_ROLE_ARN": role,
                "AWS_ENDPOINT_URL_STS": issuer.url,
            },
        }[source]
        url = bucket.put_model("model.pt", "InPlace")
        server = berth.serve(url, env=env | {"AWS_ENDPOINT_URL_S3": bucket.endpoint})
    assert doubles(server) and issued["SecretAccessKey"] not in server.output


def test_kserves_endpoint_variables_and_a_private_authority(berth, bucket, tmp_path):
    url, certificate = bucket.put_model("model.pt", "InPlace"), tmp_path / "certificate.pem"
    plain = {"S3_ENDPOINT": bucket.endpoint.removeprefix("http://"), "S3_USE_HTTPS": "0"}
    assert doubles(berth.serve(url, env=s3.CREDENTIALS | plain))

    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=s3 -days 1"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    files = ["-keyout", tmp_path / "key.pem", "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, tmp_path / "key.pem")
    with s3.stand_in(bucket.pass_on, tls) as proxy:
        env = s3.CREDENTIALS | {"S3_ENDPOINT": proxy.url.removeprefix("https://")}
        assert "certificate" in berth.fails(url, env=env)
        assert doubles(berth.serve(url, env=env | {"AWS_CA_BUNDLE": certificate}))


def test_a_bucket_in_another_region_is_followed(berth, bucket):
    def in_ireland(request):
        if "/eu-west-1/" in request.headers["Authorization"]:
            return bucket.pass_on(request)
        request.reply(301, headers={"x-amz-bucket-region": "eu-west-1", "Content-Length": 0})

    with s3.stand_in(in_ireland) as proxy:
        assert doubles(
            berth.serve(bucket.put_model("model.pt", "InPlace"), env=bucket.through(proxy))
        )


def test_a_proxy_and_a_requester_who_pays(berth, bucket):
    url = bucket.put_model("model.pt", "InPlace")
    with s3.stand_in(bucket.pass_on) as proxy:
        env = bucket.env | {"HTTP_PROXY": proxy.url, "AWS_REQUEST_PAYER": "requester"}
        assert doubles(berth.serve(url, env=env))
    assert {headers["x-amz-request-payer"] for headers in proxy.seen} == {"requester"}


def test_a_job_needs_only_to_write_its_output(berth, bucket, tmp_path):
    def only_writes(request):
        is_upload = request.command != "HEAD" and request.command != "GET"
        return bucket.pass_on(request) if is_upload else request.reply(403)

    (tmp_path / "rows.csv").write_text("1\n")
    paths = [f"--input={tmp_path}/rows.csv", f"--output={bucket.url('out/')}"]
    with s3.stand_in(only_writes) as proxy:
        arguments = ["transform", models.save("InPlace", tmp_path / "m"), *paths]
        job = Process(arguments, bucket.through(proxy), berth.cache)
        assert job.wait() == 0, job.output
    written = bucket.client.get_object(Bucket=bucket.name, Key="out/rows.csv.out")["Body"].read()
    assert float(written) == 2
