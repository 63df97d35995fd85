apiVersion: v1
kind: Service
metadata:
  name: samebits-parity
spec:
  selector: {app: samebits-parity}
  ports: [{name: grpc, port: 50052}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: samebits-parity
spec:
  replicas: 1 # an uploaded adapter lives in the replica that took it
  strategy: {type: Recreate}
  selector: {matchLabels: {app: samebits-parity}}
  template:
    metadata: {labels: {app: samebits-parity}}
    spec:
      containers:
        - name: main
          command: [samebits, parity, serve]
          env:
            - {name: SAMEBITS_PORT, value: "50052"}
            - name: SAMEBITS_SAMPLER
              value: http://samebits-sampler-0.samebits-sampler:30000 http://samebits-sampler-1.samebits-sampler:30000
          ports: [{name: grpc, containerPort: 50052}]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
