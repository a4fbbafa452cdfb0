"""Uses the SageMaker SDK's local mode as a user would. It runs in a process of its own.

Usage: local_mode.py endpoint|transform IMAGE BUCKET FOLDER PORT
"""

import sys
from pathlib import Path

import numpy as np

ROLE = "arn:aws:iam::123456789012:role/unused"


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("localhost", "127.0.0.1"):
        raise SystemExit(f"the SDK tried to reach {arguments[0]}")


def publish_on_loopback(container):
    """The SDK publishes its port on every interface, and has no setting for that."""
    original = container._create_docker_host

    def create(*arguments):
        host = original(*arguments)
        return host | {"ports": [f"127.0.0.1:{ports}" for ports in host["ports"]]}

    container._create_docker_host = create


def main(task, image, bucket, folder, port):
    sys.addaudithook(stay_on_loopback)
    import sagemaker.local.image
    from sagemaker.pytorch import PyTorchPredictor

    publish_on_loopback(sagemaker.local.image._SageMakerContainer)
    session = sagemaker.local.LocalSession(default_bucket=bucket)
    session.config = {
        "local": {
            "serving_port": int(port),
            "container_root": folder,
            "container_config": {"labels": {"berth-test": bucket}},
        }
    }
    model = sagemaker.Model(
        image,
        f"s3://{bucket}/model.tar.gz",
        ROLE,
        predictor_cls=PyTorchPredictor,
        env={"AWS_EC2_METADATA_DISABLED": "true"},
        sagemaker_session=session,
    )
    if task == "endpoint":
        # A local endpoint is up on return, and waiting would only add a 30 s poll.
        predictor = model.deploy(1, "local", wait=False)
        try:
            np.save(
                Path(folder, "answer.npy"), predictor.predict(np.load(Path(folder, "rows.npy")))
            )
        finally:
            predictor.delete_endpoint()
    else:
        # berth ends every line, and assemble_with="Line" would add a blank one after each reply.
        output = f"s3://{bucket}/out"
        job = model.transformer(1, "local", accept="text/csv", max_payload=1, output_path=output)
        # Even in local mode, the SDK would ask CloudWatch for the logs.
        options = {"content_type": "text/csv", "split_type": "Line", "logs": False}
        job.transform(f"s3://{bucket}/in", job_name="job", **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
