model: [./model]
served_model_name: [one, "no"]
host: 127.0.0.1
api-key: 0123
--backend: native
weights: int8
max-model-len: 128
max_num_seqs: 4
kv-cache-tokens: 256
no-speculation: true
share-kv-events: no
chat-template: "{{ messages[-1].content }}"
kv-events-config:
  enable_kv_cache_events: false
shutdown-timeout: 1.5
log-level: INFO
