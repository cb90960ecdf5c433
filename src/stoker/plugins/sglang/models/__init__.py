"""SGLang adds the `EntryClass` of each module here to its own models."""
