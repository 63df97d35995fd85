# What the trainer and the parity service share. They open the health port only once the model is loaded.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      terminationGracePeriodSeconds: 120 # for draining, and the last autosaves
      containers:
        - name: main
          env:
            - {name: SAMEBITS_TLS_CERT, value: /secrets/tls/tls.crt}
            - {name: SAMEBITS_TLS_KEY, value: /secrets/tls/tls.key}
            - {name: SAMEBITS_TOKENS, value: /secrets/tokens/tokens}
            - {name: SAMEBITS_HEALTH_PORT, value: "50050"}
            - {name: SAMEBITS_METRICS_PORT, value: "9090"}
          ports:
            - {name: health, containerPort: 50050}
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 50050}, periodSeconds: 5, failureThreshold: 720}
          readinessProbe: {grpc: {port: 50050}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50050}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 20}
          volumeMounts:
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: samebits-tls}}
        - {name: tokens, secret: {secretName: samebits-tokens}}
