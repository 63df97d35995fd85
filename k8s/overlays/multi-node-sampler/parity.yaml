apiVersion: apps/v1
kind: Deployment
metadata:
  name: samebits-parity
  namespace: samebits
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - {name: SAMEBITS_SAMPLER, value: "http://samebits-sampler-0.samebits-sampler:30000"}
