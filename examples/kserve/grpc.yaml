# The same model over gRPC as well. The probes stay on HTTP.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: classifier-grpc
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    serviceAccountName: s3-reader
    model:
      runtime: berth
      modelFormat: {name: pytorch}
      protocolVersion: grpc-v2
      storageUri: s3://my-bucket/classifier
      resources:
        requests: {cpu: "1", memory: 1Gi}
        limits: {cpu: "1", memory: 1Gi}
      args:
        - --grpc_port=8081
      # The first port becomes the Service's port 80. A name with "grpc" in it marks HTTP/2.
      ports:
        - {name: http, containerPort: 8080, protocol: TCP}
        - {name: grpc, containerPort: 8081, protocol: TCP}
