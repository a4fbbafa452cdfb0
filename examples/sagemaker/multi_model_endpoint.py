"""Deploys one endpoint for every archive under an S3 prefix, and sends a row to one of them."""

import argparse

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth-multi-model")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--models", required=True, help="an S3 prefix of archives, ending in /")
parser.add_argument("--target", required=True, help="one archive's key, relative to the prefix")
parser.add_argument("--row", default="5.1,3.5,1.4,0.2", help="a line of CSV to send")
options = parser.parse_args()

sagemaker = boto3.client("sagemaker")
sagemaker.create_model(
    ModelName=options.name,
    ExecutionRoleArn=options.role,
    PrimaryContainer={"Image": options.image, "Mode": "MultiModel", "ModelDataUrl": options.models},
)
sagemaker.create_endpoint_config(
    EndpointConfigName=options.name,
    ProductionVariants=[
        {
            "VariantName": "main",
            "ModelName": options.name,
            "InstanceType": "ml.m5.xlarge",
            "InitialInstanceCount": 1,
        }
    ],
)
sagemaker.create_endpoint(EndpointName=options.name, EndpointConfigName=options.name)
sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=options.name)

# The first request for a model waits while SageMaker downloads it and berth loads it.
reply = boto3.client("sagemaker-runtime").invoke_endpoint(
    EndpointName=options.name,
    TargetModel=options.target,
    ContentType="text/csv",
    Accept="application/json",
    Body=options.row,
)
print(reply["Body"].read().decode())
