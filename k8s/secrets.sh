#!/bin/sh
# secrets.sh DIR: write a private authority, a certificate for the servers, tokens and keys, for `kubectl apply -k DIR`.
set -eu
umask 077
mkdir -- "${1:?usage: secrets.sh DIR}"
cd -- "$1"

key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
names=DNS:localhost
for service in samebits-trainer samebits-parity; do
  names="$names,DNS:$service,DNS:$service.samebits,DNS:$service.samebits.svc,DNS:$service.samebits.svc.cluster.local"
done
openssl req -x509 $key -subj /CN=samebits-authority -keyout ca.key -out ca.crt
openssl req -x509 $key -subj /CN=samebits -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
  -addext "subjectAltName=$names" -addext basicConstraints=CA:FALSE

for name in gate.token user.token key admin-key; do
  printf %s "$(openssl rand -hex 32)" > $name
done
printf 'gate %s\nuser %s\n' "$(cat gate.token)" "$(cat user.token)" > tokens

cat > kustomization.yaml <<'END'
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebits
generatorOptions: {disableNameSuffixHash: true}
secretGenerator:
  - {name: samebits-tls, type: kubernetes.io/tls, files: [tls.crt, tls.key, ca.crt]}
  - {name: samebits-tokens, files: [tokens]}
  - {name: samebits-gate, files: [token=gate.token]}
  - {name: samebits-sampler-keys, files: [key, admin-key]}
END
