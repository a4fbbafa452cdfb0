"""Deploys an asynchronous endpoint, and queues one large request."""

import argparse

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth-async")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--model", required=True, help="the S3 URL of a model.tar.gz")
parser.add_argument("--input", required=True, help="the S3 URL of a JSON request")
parser.add_argument("--output", required=True, help="an S3 prefix for answers and failures")
options = parser.parse_args()

sagemaker = boto3.client("sagemaker")
sagemaker.create_model(
    ModelName=options.name,
    ExecutionRoleArn=options.role,
    PrimaryContainer={
        "Image": options.image,
        "ModelDataUrl": options.model,
        # SageMaker allows this much here. berth would stop at 100MB and 60s.
        "Environment": {"BERTH_MAX_REQUEST_SIZE": "1GB", "BERTH_REQUEST_TIMEOUT": "1h"},
    },
)
sagemaker.create_endpoint_config(
    EndpointConfigName=options.name,
    ProductionVariants=[
        {
            "VariantName": "main",
            "ModelName": options.name,
            "InstanceType": "ml.m6i.2xlarge",
            "InitialInstanceCount": 1,
        }
    ],
    AsyncInferenceConfig={
        "OutputConfig": {
            "S3OutputPath": f"{options.output}/answers",
            "S3FailurePath": f"{options.output}/failures",
        },
        # Each request is held in memory whole.
        "ClientConfig": {"MaxConcurrentInvocationsPerInstance": 2},
    },
)
sagemaker.create_endpoint(EndpointName=options.name, EndpointConfigName=options.name)
sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=options.name)

reply = boto3.client("sagemaker-runtime").invoke_endpoint_async(
    EndpointName=options.name,
    InputLocation=options.input,
    ContentType="application/json",
    InvocationTimeoutSeconds=3600,
)
print("The answer will be at", reply["OutputLocation"])
