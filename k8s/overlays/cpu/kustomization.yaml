apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebits
resources: [../../base]
images: [{name: samebits, newTag: 0.1.0-cpu}]
configMapGenerator:
  - name: samebits
    behavior: merge
    literals: # a container sees all of its node's cores, so name those that it requests
      - OMP_NUM_THREADS=2
      - NUMBA_NUM_THREADS=2
