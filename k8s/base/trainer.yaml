apiVersion: v1
kind: Service
metadata:
  name: samebits-trainer
spec:
  selector: {statefulset.kubernetes.io/pod-name: samebits-trainer-0} # rank 0 serves the calls
  ports: [{name: grpc, port: 50051}, {name: tinker, port: 8000}]
---
apiVersion: v1
kind: Service
metadata:
  name: samebits-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the ranks must find each other before any is ready
  selector: {app: samebits-trainer}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: samebits-trainer
spec:
  serviceName: samebits-ranks
  replicas: 1
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: samebits-trainer}}
  template:
    metadata: {labels: {app: samebits-trainer}}
    spec:
      containers:
        - name: main
          command: [samebits, trainer, serve]
          env:
            - {name: SAMEBITS_PORT, value: "50051"}
            - {name: SAMEBITS_TINKER_PORT, value: "8000"}
            - {name: SAMEBITS_STATE_DIR, value: /state}
            - {name: TRITON_CACHE_DIR, value: /state/triton} # so that a new pod finds the compiled kernels
            - {name: SAMEBITS_SAMPLER, value: "dns+http://samebits-sampler:30000"}
            - {name: SAMEBITS_AUTOSAVE_STEPS, value: "10"}
          ports: [{name: grpc, containerPort: 50051}, {name: tinker, containerPort: 8000}]
          volumeMounts: [{name: state, mountPath: /state}]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 100Gi}}
