"""Deploys a base model and a LoRA adapter as inference components, and prompts the adapter."""

import argparse
import json
import time

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth-adapters")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--model", required=True, help="the S3 URL of the base's model.tar.gz")
parser.add_argument("--adapter", required=True, help="the S3 URL of a PEFT adapter's .tar.gz")
options = parser.parse_args()

sagemaker = boto3.client("sagemaker")
base, adapter = f"{options.name}-base", f"{options.name}-adapter"


def wait_for(component: str) -> None:
    """boto3 has no waiter for inference components."""
    while True:
        state = sagemaker.describe_inference_component(InferenceComponentName=component)
        if state["InferenceComponentStatus"] == "InService":
            return
        if state["InferenceComponentStatus"] != "Creating":
            raise SystemExit(f"{component} did not start: {state.get('FailureReason')}")
        time.sleep(15)


sagemaker.create_model(
    ModelName=options.name,
    ExecutionRoleArn=options.role,
    PrimaryContainer={
        "Image": options.image,
        "ModelDataUrl": options.model,
        # Turns on the routes through which SageMaker loads adapters.
        "Environment": {"OPTION_ENABLE_LORA": "true"},
    },
)
sagemaker.create_endpoint_config(
    EndpointConfigName=options.name,
    ExecutionRoleArn=options.role,
    ProductionVariants=[
        {"VariantName": "main", "InstanceType": "ml.m6i.2xlarge", "InitialInstanceCount": 1}
    ],
)
sagemaker.create_endpoint(EndpointName=options.name, EndpointConfigName=options.name)
sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=options.name)

sagemaker.create_inference_component(
    InferenceComponentName=base,
    EndpointName=options.name,
    VariantName="main",
    Specification={
        "ModelName": options.name,
        "ComputeResourceRequirements": {
            "NumberOfCpuCoresRequired": 4,
            "MinMemoryRequiredInMb": 16384,
        },
    },
    RuntimeConfig={"CopyCount": 1},
)
wait_for(base)

# An adapter has no resources of its own: it runs in each copy of its base.
sagemaker.create_inference_component(
    InferenceComponentName=adapter,
    EndpointName=options.name,
    Specification={
        "BaseInferenceComponentName": base,
        "Container": {"ArtifactUrl": options.adapter},
    },
)
wait_for(adapter)

reply = boto3.client("sagemaker-runtime").invoke_endpoint(
    EndpointName=options.name,
    InferenceComponentName=adapter,
    ContentType="application/json",
    Body=json.dumps({"inputs": "How is the weather", "parameters": {"max_new_tokens": 25}}),
)
print(reply["Body"].read().decode())
