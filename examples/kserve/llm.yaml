apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: smol
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    name: smol
  replicas: 2
  # The scheduler routes by the vllm:* metrics.
  router:
    gateway: {}
    route: {}
    scheduler: {}
  template:
    containers:
      - name: main
        image: REGISTRY/berth:TAG
        # KServe's own command is a shell script around `vllm serve`.
        command: [berth]
        args: [vllm, serve, /mnt/models, --served-model-name=smol, --port=8000]
        securityContext:
          # The image names no user, because SageMaker expects root.
          runAsUser: 1000
        resources:
          limits: {cpu: "2", memory: 4Gi}
