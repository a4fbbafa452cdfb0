# KServe downloads the base model. berth fetches each adapter itself, on its first use.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: assistant
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    serviceAccountName: s3-reader
    model:
      runtime: berth
      modelFormat: {name: huggingface}
      protocolVersion: v2
      storageUri: s3://my-bucket/base
      resources:
        requests: {cpu: "1", memory: 8Gi}
        limits: {cpu: "1", memory: 8Gi}
      args:
        - --adapters=s3://my-bucket/adapters
      # KServe gives the S3 credentials to its init container only.
      envFrom:
        - secretRef: {name: s3-credentials}
      env:
        - {name: AWS_REGION, value: us-east-1}
