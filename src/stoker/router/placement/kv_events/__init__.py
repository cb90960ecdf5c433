"""KV events on the wire: vLLM's and SGLang's formats, and their ZMQ sockets."""
