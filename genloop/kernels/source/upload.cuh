// Copies a part of a weight from the host's pinned memory to its place on the device, and gives it
// its layout there. A thread moves 16 bytes, or one piece of codes.
//
// The arguments: the source, the weight's address, the part's offset and size in bytes, and the
// number of rows and of columns on the device.

struct Upload {
  const u8* source;
  u8* target;
  u64 offset, bytes, rows, columns;

  // Calls `move(offset in the part)` for each of this thread's shares of EACH bytes.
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

  // INTERLEAVE rows take turns, two pieces at a time. `columns` counts a row's bytes.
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
