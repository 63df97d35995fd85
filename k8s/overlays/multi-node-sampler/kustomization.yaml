# One sampler on two pods of eight GPUs. Its first pod takes all requests.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebits
resources: [../gpu, ranks.yaml]
patches: [{path: sampler.yaml}, {path: service.yaml}, {path: parity.yaml}]
