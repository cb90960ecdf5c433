# The fleet of ../kubernetes, whose workers decode, with more that compute their long prompts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
  - prefill.yaml
patches:
  - target: {kind: Deployment, name: stoker-worker}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --role=decode}
      - {op: add, path: /spec/template/metadata/labels/stoker~1pool, value: workers}
      - {op: test, path: /spec/template/spec/containers/0/env/1/name, value: STOKER_FLEET_KEY}
      - {op: remove, path: /spec/template/spec/containers/0/env/1/valueFrom/secretKeyRef/optional}
  - target: {kind: Deployment, name: stoker-router}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --discover=k8s://?selector=app.kubernetes.io/name=stoker,app.kubernetes.io/component=prefill
