apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebits
resources: [../gpu]
patches: [{path: trainer.yaml}]
