apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebits
resources: [namespace.yaml, sampler.yaml, trainer.yaml, parity.yaml, gate.yaml, network.yaml]
configMapGenerator:
  - name: samebits
    literals:
      - SAMEBITS_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - SAMEBITS_HOST=0.0.0.0
      - SAMEBITS_LOG_FORMAT=json
patches:
  - {path: pod.yaml, target: {kind: StatefulSet|Deployment|Job}}
  - {path: keys.yaml, target: {kind: StatefulSet|Deployment}}
  - {path: server.yaml, target: {kind: StatefulSet|Deployment, name: samebits-(trainer|parity)}}
