"""Checks audio files for problems that FFmpeg does not report: truncation, or a huge MP4 index.

FFmpeg plays whatever it can, so it decodes the first part of a truncated file without an error.
"""

import re
import struct
import zlib
from collections.abc import Iterator

# A program that writes a WAV file to a pipe cannot know its size, and declares 0, or this or more.
_UNKNOWN_SIZE = 0x7FFF0000
_CHUNK_NAME = re.compile(rb"(?!RIFF|data)[ -~]{4}")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
# A page's header: magic, flags, time, stream, page number, checksum and segment count.
_OGG_PAGE = struct.Struct("<4sxBqIIIB")
_OGG_LAST_PAGE = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# In kbit/s, by the index in a frame's header: for MPEG-1 layer III, and for its lower sample rates.
_MP3_BITRATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MP3_LOW_BITRATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MP3_LENGTH_TAGS = (b"Xing", b"Info", b"VBRI")
_LONGEST_MP3_FRAME = 1441
# An MP4 index this long takes about 70 MiB. Thirty seconds of AAC have 1,400 entries.
_MAX_INDEX_ENTRIES = 1 << 21
# The fewest samples in one index entry, where uncompressed audio is indexed by the chunk.
_SAMPLES_PER_ENTRY = 128
_TABLE = re.compile(rb"(?=(stsz|stz2|trun|stco|co64|stsc|elst|cmov))")


def is_whole_wav(content: bytes) -> bool:
    """Return whether a WAV file's header gives the right size for its audio data.

    The size is too large if the file was truncated. It is too small if the recording program was
    killed before updating the header, and FFmpeg would then silently drop the rest of the audio.
    """
    at = 12
    while at + 8 <= len(content):
        name, size = struct.unpack_from("<4sI", content, at)
        if name == b"data":
            end = at + 8 + size
            is_unknown = size == 0 or size >= _UNKNOWN_SIZE
            return is_unknown or (end <= len(content) and _is_wav_trailer(content[end:]))
        at += 8 + size + size % 2
    return True


def _is_wav_trailer(trailer: bytes) -> bool:
    """Return whether the bytes after a WAV file's data chunk are valid non-audio data.

    Padding, a metadata tag and another chunk are all valid.
    """
    trailer = trailer.lstrip(b"\0")
    if len(trailer) < 8 or trailer.startswith(_TAGS):
        return True
    name, size = struct.unpack_from("<4sI", trailer)
    return bool(_CHUNK_NAME.fullmatch(name) and 8 + size <= len(trailer))


def is_whole_ogg(content: bytes) -> bool:
    """Return whether an Ogg file has no damaged, truncated or skipped pages.

    FFmpeg skips a bad page silently. The end-of-stream flag is not required, because recorders
    often omit that flag.
    """
    next_pages: dict[int, int] = {}
    start = 0
    while content.startswith(b"OggS", start) and start + _OGG_PAGE.size <= len(content):
        _, flags, _, stream, number, checksum, segments = _OGG_PAGE.unpack_from(content, start)
        sizes = start + _OGG_PAGE.size
        end = sizes + segments + sum(content[sizes : sizes + segments])
        is_in_order = next_pages.pop(stream, number) == number
        if not is_in_order or _ogg_checksum(content[start:end]) != checksum:
            return False
        if not flags & _OGG_LAST_PAGE:
            next_pages[stream] = number + 1
        start = end
    # Tags may follow a stream that has ended. After any other, what follows is a broken page.
    return content.find(b"OggS", start) < 0 and not (next_pages and start < len(content))


def _ogg_checksum(page: bytes) -> int:
    """Return an Ogg page's CRC, computed with the page's checksum field zeroed.

    Ogg's CRC is like zlib's CRC-32, but with the bit order reversed and with no initial or final
    inversion.
    """
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    return int(f"{zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF:032b}"[::-1], 2)


def is_whole_mp3_frame(frame: bytes, sample_rate: int) -> bool:
    """Return whether an MP3 frame has all the bytes that its header implies."""
    if len(frame) < 4:
        return False
    bitrates, samples = (_MP3_BITRATES, 1152) if sample_rate >= 32_000 else (_MP3_LOW_BITRATES, 576)
    return len(frame) >= samples // 8 * bitrates[frame[2] >> 4] * 1000 // sample_rate


def mp3_declares_length(content: bytes, first_frame_offset: int) -> bool:
    """Return whether an MP3 file has a tag that gives its duration.

    Most encoders put the tag in a silent frame just before the first frame of audio.
    """
    before = content[max(first_frame_offset - _LONGEST_MP3_FRAME, 0) : first_frame_offset]
    return any(tag in before for tag in _MP3_LENGTH_TAGS)


def is_mp4(content: bytes) -> bool:
    return content[4:8] == b"ftyp"


def has_small_mp4_index(content: bytes) -> bool:
    """Return whether FFmpeg can index an MP4 file in a bounded amount of memory.

    On opening a file, FFmpeg allocates an index entry for every frame that the header declares.
    A 2 KB file can declare enough frames to take gigabytes.
    """
    frames = chunks = longest_chunk = edits = 0
    for name, at in _mp4_tables(content):
        count = _read_uint32(content, at + 8)
        if name == b"cmov":  # A compressed header could hold anything.
            return False
        if name in (b"stsz", b"stz2"):
            frames += _read_uint32(content, at + 12)
        elif name == b"trun":
            frames += count
        elif name in (b"stco", b"co64"):
            chunks += count
        elif name == b"elst":  # Each edit may repeat the whole index.
            edits = max(edits, count)
        elif (frames := frames + count) <= _MAX_INDEX_ENTRIES:
            sizes = (_read_uint32(content, at + 16 + 12 * row) for row in range(count))
            longest_chunk = max(longest_chunk, max(sizes, default=0))
    entries = frames + chunks * longest_chunk // _SAMPLES_PER_ENTRY
    return entries * max(edits, 1) <= _MAX_INDEX_ENTRIES


def _mp4_tables(content: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield the name and byte offset of each MP4 box that indexes the samples, such as `stsz`."""
    # FFmpeg reads these boxes at any nesting depth, so search everything but the media data.
    start = 0
    while content[start + 4 : start + 8]:
        size = _read_uint32(content, start)
        if size == 1:
            size = int.from_bytes(content[start + 8 : start + 16])
        end = start + size if size >= 8 else len(content)
        if content[start + 4 : start + 8] != b"mdat":
            found = _TABLE.finditer(content, start, min(end, len(content)))
            yield from ((match[1], match.start()) for match in found)
        start = end


def _read_uint32(content: bytes, offset: int) -> int:
    return int.from_bytes(content[offset : offset + 4])
