"""The native CPU back end: Python records a plan, and the C extension in csrc/ runs it."""
