apiVersion: batch/v1
kind: Job
metadata:
  name: samebits-gate
spec:
  ttlSecondsAfterFinished: 86400
  backoffLimit: 15 # exit code 2 is "could not judge", as while the servers start
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [1]}}
  template:
    metadata: {labels: {app: samebits-gate, samebits/client: "true"}}
    spec:
      restartPolicy: Never
      containers:
        - name: main
          command: [samebits, gate, --strict]
          args:
            - --parity=samebits-parity:50052
            - --sampler=http://samebits-sampler-0.samebits-sampler:30000
            - --reproduction=/tmp/reproduction.jsonl
          env:
            - {name: SAMEBITS_CLIENT_CA, value: /secrets/ca/ca.crt}
            - name: SAMEBITS_CLIENT_TOKEN
              valueFrom: {secretKeyRef: {name: samebits-gate, key: token}}
          volumeMounts: [{name: ca, mountPath: /secrets/ca, readOnly: true}]
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
      volumes:
        - name: ca
          secret: {secretName: samebits-tls, items: [{key: ca.crt, path: ca.crt}]}
