# A TorchScript model over REST. The prefix holds model.pt.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: classifier
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    serviceAccountName: s3-reader
    model:
      runtime: berth
      modelFormat: {name: pytorch}
      protocolVersion: v2
      storageUri: s3://my-bucket/classifier
      resources:
        requests: {cpu: "1", memory: 1Gi}
        limits: {cpu: "1", memory: 1Gi}
