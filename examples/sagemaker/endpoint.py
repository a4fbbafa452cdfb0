"""Deploys a real-time endpoint, and sends it one row."""

import argparse
from typing import Any

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--model", required=True, help="the S3 URL of a model.tar.gz")
parser.add_argument("--row", default="5.1,3.5,1.4,0.2", help="a line of CSV to send")
parser.add_argument("--gpu", action="store_true", help="the image is berth-cuda")
options = parser.parse_args()

host: Any = {"InstanceType": "ml.c6i.large"}
if options.gpu:
    # This host image has driver 580, which CUDA 13 needs.
    host = {
        "InstanceType": "ml.g5.xlarge",
        "InferenceAmiVersion": "al2023-ami-sagemaker-inference-gpu-4-1",
    }

sagemaker = boto3.client("sagemaker")
sagemaker.create_model(
    ModelName=options.name,
    ExecutionRoleArn=options.role,
    PrimaryContainer={"Image": options.image, "ModelDataUrl": options.model},
)
sagemaker.create_endpoint_config(
    EndpointConfigName=options.name,
    ProductionVariants=[
        host | {"VariantName": "main", "ModelName": options.name, "InitialInstanceCount": 1}
    ],
)
sagemaker.create_endpoint(EndpointName=options.name, EndpointConfigName=options.name)
sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=options.name)

reply = boto3.client("sagemaker-runtime").invoke_endpoint(
    EndpointName=options.name, ContentType="text/csv", Accept="application/json", Body=options.row
)
print(reply["Body"].read().decode())
