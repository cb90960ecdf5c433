"""The letters in which byte-level BPE spells bytes."""


def _alphabet() -> dict[str, int]:
    """Visible bytes stand for themselves, and the others are spelled from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(hidden)
    }


BYTE_OF_LETTER = _alphabet()
_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}


def in_letters(token: bytes) -> str:
    return token.decode("latin-1").translate(_LETTER_OF_BYTE)
