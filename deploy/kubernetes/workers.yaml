apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-worker
spec:
  # The autoscaler sets the number of replicas.
  progressDeadlineSeconds: 1800 # for downloading a model
  # Time for routers to admit a new worker, and name it as the heir of the one that is stopped next.
  minReadySeconds: 10
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # longer than --shutdown-timeout
      # A Service named stoker would set STOKER_PORT, which Stoker reads as --port.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: worker
      containers:
        - name: worker
          image: stoker
          args: [serve, --host=0.0.0.0, --port=8000, --shutdown-timeout=30]
          envFrom:
            - configMapRef: {name: stoker-worker}
          env:
            - name: STOKER_API_KEY
              valueFrom:
                secretKeyRef: {name: stoker, key: api-key}
            - name: STOKER_FLEET_KEY
              valueFrom:
                secretKeyRef: {name: stoker, key: fleet-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: stoker, key: hf-token, optional: true}
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 4
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # Stoker sizes its threads and its KV cache from the limits.
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: home, mountPath: /home/stoker}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: home # holds the downloaded model and its packed weights
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
