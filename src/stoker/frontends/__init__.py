"""Wire protocols, translated to and from the Generator interface."""
