# Two replicas that hold a GPU each. Replace the container with your model server.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 2
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      nodeSelector: {gpu-group: inference}
      containers:
        - name: server
          image: nvidia/cuda:12.6.3-base-ubuntu24.04
          command: [sh, -c, "trap exit TERM; nvidia-smi; sleep infinity & wait"]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
