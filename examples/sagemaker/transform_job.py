"""Runs a transform job that writes each line of CSV with its answer."""

import argparse
from typing import Any

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth-transform")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--model", required=True, help="the S3 URL of a model.tar.gz")
parser.add_argument("--input", required=True, help="an S3 prefix of CSV files")
parser.add_argument("--output", required=True, help="an S3 prefix for the answers")
parser.add_argument("--gpu", action="store_true", help="the image is berth-cuda")
options = parser.parse_args()

host: Any = {"InstanceType": "ml.m5.large"}
if options.gpu:
    # This host image has driver 580, which CUDA 13 needs.
    host = {
        "InstanceType": "ml.g5.xlarge",
        "TransformAmiVersion": "al2-ami-sagemaker-batch-gpu-580",
    }

sagemaker = boto3.client("sagemaker")
sagemaker.create_model(
    ModelName=options.name,
    ExecutionRoleArn=options.role,
    PrimaryContainer={"Image": options.image, "ModelDataUrl": options.model},
)
sagemaker.create_transform_job(
    TransformJobName=options.name,
    ModelName=options.name,
    TransformInput={
        "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": options.input}},
        "ContentType": "text/csv",
        "SplitType": "Line",
    },
    TransformOutput={"S3OutputPath": options.output, "Accept": "text/csv", "AssembleWith": "Line"},
    DataProcessing={"JoinSource": "Input"},
    TransformResources=host | {"InstanceCount": 1},
    # Otherwise one bad record loses its file's output, and fails the job.
    Environment={"BERTH_ON_BAD_RECORD": "mark"},
)
sagemaker.get_waiter("transform_job_completed_or_stopped").wait(TransformJobName=options.name)
print("The answers are under", options.output)
