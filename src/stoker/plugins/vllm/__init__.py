"""A vLLM platform with its own worker. vLLM schedules; Stoker runs the model and samples."""
