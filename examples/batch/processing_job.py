"""Runs `berth transform` as a SageMaker Processing job, with an instance for each shard."""

import argparse

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth-transform")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
parser.add_argument("--model", required=True, help="the S3 URL of a model")
parser.add_argument("--input", required=True, help="an S3 prefix of records")
parser.add_argument("--output", required=True, help="an S3 prefix for the answers")
parser.add_argument("--shards", type=int, default=4)
options = parser.parse_args()

# berth reads and writes S3 itself, so a second job goes on where a failed one stopped.
command = ["transform", options.model, f"--input={options.input}", f"--output={options.output}"]
sagemaker = boto3.client("sagemaker")
sagemaker.create_processing_job(
    ProcessingJobName=options.name,
    RoleArn=options.role,
    AppSpecification={
        "ImageUri": options.image,
        "ContainerArguments": [*command, f"--shard=auto/{options.shards}"],
    },
    ProcessingResources={
        "ClusterConfig": {
            "InstanceType": "ml.m5.large",
            "InstanceCount": options.shards,
            "VolumeSizeInGB": 30,
        }
    },
)
sagemaker.get_waiter("processing_job_completed_or_stopped").wait(ProcessingJobName=options.name)
print("The answers are under", options.output)
