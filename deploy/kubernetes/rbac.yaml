# Routers list and watch the Pods of their own namespace. Workers get no token at all.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-router
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: stoker-router
subjects:
  - kind: ServiceAccount
    name: stoker-router
