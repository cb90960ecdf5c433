apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-router
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/component: router
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      serviceAccountName: stoker-router
      terminationGracePeriodSeconds: 50 # longer than preStop and --shutdown-timeout together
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
              app.kubernetes.io/component: router
      containers:
        - name: router
          image: stoker
          args:
            - route
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=30
            - --discover=k8s://?selector=app.kubernetes.io/name=stoker,app.kubernetes.io/component=worker
          env:
            - name: STOKER_API_KEY
              valueFrom:
                secretKeyRef: {name: stoker, key: api-key}
            - name: STOKER_FLEET_KEY
              valueFrom:
                secretKeyRef: {name: stoker, key: fleet-key, optional: true}
          lifecycle:
            # It serves on until every node has taken it out of the Service.
            preStop:
              exec:
                command: [sleep, "5"]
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
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: home, mountPath: /home/stoker}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: router
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-router
spec:
  selector:
    app.kubernetes.io/component: router
  ports:
    - name: http
      port: 8000
      targetPort: http
