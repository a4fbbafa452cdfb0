"""Deploys a real-time endpoint, and sends it one row."""

import argparse

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--model", required=True, help="the S3 URL of a model.tar.gz")
parser.add_argument("--row", default="5.1,3.5,1.4,0.2", help="a line of CSV to send")
options = parser.parse_args()

sagemaker = boto3.client("sagemaker")
sagemaker.create_model(
    ModelName=options.name,
    ExecutionRoleArn=options.role,
    PrimaryContainer={"Image": options.image, "ModelDataUrl": options.model},
)
sagemaker.create_endpoint_config(
    EndpointConfigName=options.name,
    ProductionVariants=[
        {
            "VariantName": "main",
            "ModelName": options.name,
            "InstanceType": "ml.c6i.large",
            "InitialInstanceCount": 1,
        }
    ],
)
sagemaker.create_endpoint(EndpointName=options.name, EndpointConfigName=options.name)
sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=options.name)

reply = boto3.client("sagemaker-runtime").invoke_endpoint(
    EndpointName=options.name, ContentType="text/csv", Accept="application/json", Body=options.row
)
print(reply["Body"].read().decode())
