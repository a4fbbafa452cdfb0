# Kubernetes gives each pod its index, and starts it again if it fails or loses its node.
apiVersion: batch/v1
kind: Job
metadata:
  name: berth-transform
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 5
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: berth
          image: berth
          args:
            - transform
            - s3://my-bucket/model.tar.gz
            - --input=s3://my-bucket/in
            - --output=s3://my-bucket/out
            - --shard=auto/4
          # From ../kserve/s3-access.yaml.
          envFrom:
            - secretRef:
                name: s3-credentials
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
