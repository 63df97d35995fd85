apiVersion: v1
kind: Service
metadata:
  name: samebits-sampler
  namespace: samebits
spec:
  selector: {statefulset.kubernetes.io/pod-name: samebits-sampler-0} # the other pod answers only health checks
