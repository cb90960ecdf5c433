"""Where a router learns of its workers: DNS, etcd or Kubernetes."""
