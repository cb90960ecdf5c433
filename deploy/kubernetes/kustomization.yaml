apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - routers.yaml
  - workers.yaml
  - autoscaler.yaml
labels:
  - pairs:
      app.kubernetes.io/name: stoker
    includeSelectors: true
configMapGenerator:
  # Any flag of `stoker serve`, as its variable. A change rolls the workers.
  - name: stoker-worker
    literals:
      - STOKER_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      # Requests past this many wait in the queue, which is what the autoscaler sees.
      - STOKER_MAX_NUM_SEQS=16
