# Adds replicas while requests wait. It needs KEDA, and a Prometheus that scrapes annotated pods.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: classifier-scaled
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
    prometheus.io/path: /metrics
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
    minReplicas: 1
    maxReplicas: 8
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: http://prometheus.monitoring.svc:9090
              # One scrape sees one instant of a queue that empties with each batch.
              query: sum(avg_over_time(berth_queue_depth{model="classifier-scaled"}[1m]))
            # KEDA divides the sum by this to get the number of replicas.
            target: {type: Value, value: "8"}
