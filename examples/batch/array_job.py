"""Runs `berth transform` as an AWS Batch array job, with a child for each shard."""

import argparse

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="berth-transform")
parser.add_argument("--image", required=True, help="berth's image in your ECR repository")
parser.add_argument("--role", required=True, help="the ARN of a role that may use the bucket")
parser.add_argument("--model", required=True, help="the S3 URL of a model")
parser.add_argument("--input", required=True, help="an S3 prefix of records")
parser.add_argument("--output", required=True, help="an S3 prefix for the answers")
parser.add_argument("--shards", type=int, default=4)
parser.add_argument("--queue", required=True, help="a job queue on EC2, which may use Spot")
options = parser.parse_args()

command = ["transform", options.model, f"--input={options.input}", f"--output={options.output}"]
batch = boto3.client("batch")
batch.register_job_definition(
    jobDefinitionName=options.name,
    type="container",
    containerProperties={
        "image": options.image,
        "command": [*command, f"--shard=auto/{options.shards}"],
        "jobRoleArn": options.role,
        "resourceRequirements": [
            {"type": "VCPU", "value": "2"},
            {"type": "MEMORY", "value": "4096"},
        ],
    },
    # Each attempt goes on where the last one stopped.
    retryStrategy={"attempts": 10},
)
batch.submit_job(
    jobName=options.name,
    jobQueue=options.queue,
    jobDefinition=options.name,
    arrayProperties={"size": options.shards},
)
print("The answers will be under", options.output)
