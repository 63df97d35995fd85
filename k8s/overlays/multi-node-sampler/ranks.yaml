apiVersion: v1
kind: Service
metadata:
  name: samebits-rendezvous
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the ranks must find the first pod before it is ready
  selector: {statefulset.kubernetes.io/pod-name: samebits-sampler-0}
---
# SGLang's ranks do not authenticate each other, use no fixed ports, and unpickle what they receive. Whoever reaches
# those ports can run code in the pods. So only the sampler's own pods may; all others get the HTTP port at most.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: samebits-sampler-ranks
spec:
  podSelector: {matchLabels: {app: samebits-sampler}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: samebits-sampler}}}]
