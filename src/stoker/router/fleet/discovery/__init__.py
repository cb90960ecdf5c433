"""Finding workers in Kubernetes, etcd or DNS."""
