"""An SGLang platform and model. SGLang schedules and edits logits; Stoker runs the model."""
