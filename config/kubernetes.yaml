# Three workers on one Postgres; see docs/install.md. They need a secret:
#   kubectl create secret generic nachtwerk --from-literal=DATABASE_URL=postgres://… \
#     --from-literal=ANTHROPIC_API_KEY=… --from-literal=GITHUB_TOKEN=…
apiVersion: v1
kind: ConfigMap
metadata:
  name: nachtwerk
data:
  nachtwerk.toml: |
    database = "env:DATABASE_URL"
    listen = "0.0.0.0:7878"
    url = "https://factory.example.com"
  shop.toml: |
    repository = "https://github.com/acme/shop.git"
    setup = "npm ci"
    checks = ["npm test"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nachtwerk
spec:
  replicas: 3
  selector:
    matchLabels: {app: nachtwerk}
  template:
    metadata:
      labels: {app: nachtwerk}
    spec:
      # An unmasked /proc is allowed only in a pod with a user namespace of its own.
      hostUsers: false
      automountServiceAccountToken: false
      securityContext: {fsGroup: 1000}
      # A worker drains on SIGTERM, and a step may take an hour.
      terminationGracePeriodSeconds: 3900
      containers:
        - name: nachtwerk
          image: registry.example.com/nachtwerk:0.1.0
          env:
            - {name: XDG_CONFIG_HOME, value: /etc}
            - {name: XDG_CACHE_HOME, value: /cache}
          envFrom:
            - secretRef: {name: nachtwerk}
          ports:
            - {name: http, containerPort: 7878}
          # No liveness probe: a worker waits out a database that is down, and a restart would cost its steps.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 16Gi}
          # Sandboxes make namespaces and mounts, which the runtime's default profiles forbid.
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            procMount: Unmasked
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: config, mountPath: /etc/nachtwerk, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: config
          configMap:
            name: nachtwerk
            items:
              - {key: nachtwerk.toml, path: nachtwerk.toml}
              - {key: shop.toml, path: projects/shop.toml}
        # A sandbox's overlay cannot lie on the container's own. With a disk of its own, `min_free_disk` sees it fill up.
        - name: cache
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources: {requests: {storage: 50Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: nachtwerk
spec:
  selector: {app: nachtwerk}
  ports:
    - {name: http, port: 80, targetPort: http}
