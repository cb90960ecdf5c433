"""SGLang takes the `EntryClass` of each module here in place of its own models of that name."""
