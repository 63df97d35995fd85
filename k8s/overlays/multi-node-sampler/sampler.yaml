# When a rank fails, both pods end, and Kubernetes restarts them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: samebits-sampler
  namespace: samebits
spec:
  replicas: 2 # as --nnodes
  template:
    spec:
      containers:
        - name: main
          args:
            - --
            - --device=cuda
            - --tp-size=16 # the GPUs of all pods
            - --nnodes=2
            - --node-rank=$(POD_INDEX)
            - --dist-init-addr=samebits-rendezvous:29500
          env:
            - name: POD_INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
          resources:
            requests: {cpu: "64", memory: 384Gi}
            limits: {memory: 384Gi, nvidia.com/gpu: 8}
