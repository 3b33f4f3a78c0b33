// Copies part of a weight tensor from pinned host memory to the device, and rearranges it into the layout
// that the kernels read. A thread moves 16 bytes at a time, or one piece (32 quantised weights).
//
// `source` is the part, and `target` is the start of the whole tensor. `offset` and `bytes` locate the part
// within the tensor as its file stores it. `rows` and `columns` are the tensor's shape on the device.

struct Upload {
  const u8* source;
  u8* target;
  u64 offset, bytes, rows, columns;

  // A grid-stride loop over the part, EACH bytes at a time. Calls `move(byte offset in the part)`.
  template <int EACH, class Move> DEVICE void each(Move move) const {
    for (u64 at = ((u64)blockIdx.x * THREADS + thread()) * EACH; at < bytes; at += (u64)gridDim.x * THREADS * EACH) move(at);
  }

  template <class T> DEVICE void transpose() const {
    each<16>([&](u64 at) {
      constexpr int COUNT = 16 / sizeof(T);
      const Several<T, COUNT> read = *(const Several<T, COUNT>*)(source + at);
      UNROLL for (int i = 0; i < COUNT; i++) if (at + i * sizeof(T) < bytes) {
        const u64 index = (offset + at) / sizeof(T) + i;
        ((T*)target)[index % rows * columns + index / rows] = read.at[i];
      }
    });
  }

  // Writes QMoE's layout, in which INTERLEAVE rows alternate two pieces at a time. `columns` is in bytes.
  template <int BITS> DEVICE void interleave() const {
    constexpr int INTERLEAVE = 16 / BITS, PER_WORD = 32 / BITS;
    typedef Several<u32, BITS> Piece;
    each<sizeof(Piece)>([&](u64 at) {
      const Piece read = *(const Piece*)(source + at);
      Piece written = {};
      UNROLL for (int k = 0; k < 32; k++) {
        const int to = stored_at<INTERLEAVE>(k);
        written.at[to / PER_WORD] |= (read.at[k / PER_WORD] >> k % PER_WORD * BITS & (1 << BITS) - 1) << to % PER_WORD * BITS;
      }
      const u64 pieces = columns / sizeof(Piece), index = (offset + at) / sizeof(Piece);
      const u64 row = index / pieces, piece = index % pieces;
      ((Piece*)target)[(row - row % INTERLEAVE) * pieces + (piece / 2 * INTERLEAVE + row % INTERLEAVE) * 2 + piece % 2] = written;
    });
  }
};

KERNEL upload_plain(const Upload upload) {
  upload.each<16>([&](u64 at) { *(uint4*)(upload.target + upload.offset + at) = *(const uint4*)(upload.source + at); });
}
KERNEL upload_transposed2(const Upload upload) { upload.transpose<u16>(); }
KERNEL upload_transposed4(const Upload upload) { upload.transpose<u32>(); }
KERNEL upload_interleaved4(const Upload upload) { upload.interleave<4>(); }
KERNEL upload_interleaved8(const Upload upload) { upload.interleave<8>(); }
