"""KV transfer between the workers of a fleet: pulls, remote prefill, and handover at shutdown."""
