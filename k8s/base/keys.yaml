# SGLang's keys: the samplers demand them, and both servers present them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - name: SAMEBITS_SAMPLER_KEY
              valueFrom: {secretKeyRef: {name: samebits-sampler-keys, key: key}}
            - name: SAMEBITS_SAMPLER_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: samebits-sampler-keys, key: admin-key}}
