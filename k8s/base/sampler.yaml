apiVersion: v1
kind: Service
metadata:
  name: samebits-sampler
spec:
  clusterIP: None # its name gives the address of each ready sampler
  selector: {app: samebits-sampler}
  ports: [{name: http, port: 30000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: samebits-sampler
spec:
  serviceName: samebits-sampler
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: samebits-sampler}}
  template:
    metadata: {labels: {app: samebits-sampler}}
    spec:
      containers:
        - name: main
          command: [samebits, sampler, serve, --port, "30000"]
          ports: [{name: http, containerPort: 30000}]
          startupProbe: {httpGet: {path: /health, port: 30000}, periodSeconds: 10, timeoutSeconds: 30, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 30000}, periodSeconds: 15, timeoutSeconds: 30}
          livenessProbe: {httpGet: {path: /health, port: 30000}, periodSeconds: 60, timeoutSeconds: 30, failureThreshold: 5}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
