apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: berth
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  # Without autoSelect, only the services that name this runtime get it.
  supportedModelFormats:
    - name: pytorch
      version: "1"
    - name: huggingface
      version: "1"
    - name: onnx
      version: "1"
    # These need the berth-python image.
    - name: sklearn
      version: "1"
    - name: xgboost
      version: "2"
    - name: lightgbm
      version: "4"
  protocolVersions: [v1, v2, grpc-v2]
  containers:
    - name: kserve-container
      image: REGISTRY/berth:TAG
      args:
        - serve
        - --model_name={{.Name}}
        - --model_dir=/mnt/models
        - --http_port=8080
      # The port opens once the model is warm. This waits as long as --load-timeout does.
      startupProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 2
        failureThreshold: 900
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 5
      securityContext:
        # The image names no user, because SageMaker expects root.
        runAsUser: 1000
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: berth-cache
          mountPath: /tmp
  volumes:
    - name: berth-cache
      emptyDir: {}
