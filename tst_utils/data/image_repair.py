"""Files that Pillow refuses although every pixel is there."""

import re
import struct
import zlib

PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_CHUNKS_THAT_SHOW = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_FRAMES = (b"\xff\xc0\0", b"\xff\xc1\0", b"\xff\xc2\0")
JPEG_SCAN = rb"\xff\xda\0.([\1-\4])"
FILLER_BYTES = 64


def _without_text_chunks(content: bytes) -> bytes | None:
    """None if a chunk that the picture depends on is damaged."""
    kept, start = [PNG_START], len(PNG_START)
    while start + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        chunk = content[start : start + length + 12]
        if kind in PNG_CHUNKS_THAT_SHOW:
            if zlib.crc32(chunk[4:-4]).to_bytes(4) != chunk[-4:]:
                return None
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)


def _has_every_scan(jpeg: bytes) -> bool:
    """A progressive JPEG that is cut between two scans decodes, to a blurred picture."""
    frame = jpeg[max(jpeg.rfind(marker) for marker in JPEG_FRAMES) :]  # An earlier one is the thumbnail's.
    finished = 0
    for scan in re.finditer(JPEG_SCAN, frame, re.DOTALL):
        channels = scan[1][0]
        if len(band := frame[scan.end() + 2 * channels :][:3]) == 3 and not band[2] & 15:  # No lower bits follow.
            finished += channels * (band[1] - band[0] + 1)
    return len(frame) > 9 and finished >= 64 * frame[9]


def repaired(content: bytes) -> list[bytes]:
    """Mended copies of a file. They count only if all give the same pixels.

    A JPEG gets its end marker after different fillers, so that a pixel which is missing would differ.
    """
    if content.startswith(JPEG_START) and _has_every_scan(content):
        return [content + filler * FILLER_BYTES + JPEG_END for filler in (b"\x00", b"\x5a", b"\xb7")]
    mended = _without_text_chunks(content) if content.startswith(PNG_START) else None
    return [mended] if mended else []
