# The metric comes through the custom metrics API: see docs/guides/kubernetes.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: stoker-worker
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: stoker-worker
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: vllm:num_requests_waiting
        target:
          type: AverageValue
          averageValue: "4"
  behavior:
    # The queue stays long while a new worker loads, which must not call for more and more.
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 60}
    # A worker takes its cache with it, and an empty queue does not mean an idle fleet.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
