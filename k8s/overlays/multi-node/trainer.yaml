# Two pods of eight GPUs form one trainer. When a rank fails, every pod's torchrun ends, and Kubernetes restarts them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: samebits-trainer
  namespace: samebits
spec:
  replicas: 2 # as PET_NNODES
  template:
    spec:
      containers:
        - name: main
          command: [torchrun, --module, --, samebits.cli, trainer, serve]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: auto} # one for each GPU
            - {name: PET_MASTER_ADDR, value: samebits-trainer-0.samebits-ranks}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
          resources:
            requests: {cpu: "64", memory: 384Gi}
            limits: {memory: 384Gi, nvidia.com/gpu: 8}
