"""Wire protocols, translated to and from the interfaces in `core`."""
