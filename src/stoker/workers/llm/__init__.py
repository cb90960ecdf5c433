"""The engine and the text layer behind the Generator interface."""
