apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  template:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: main
          resources:
            requests: {cpu: "8", memory: 48Gi, ephemeral-storage: 40Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
