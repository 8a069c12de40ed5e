#include "inflate.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace batch_rl {
namespace {

class Bits {
 public:
  Bits(const uint8_t* in, size_t bytes) : in_(in), end_(8 * bytes) {}

  // At least the next 57 bits, which is enough for a whole match.
  uint64_t Peek() const {
    uint64_t word;
    std::memcpy(&word, in_ + at_ / 8, sizeof word);
    return word >> at_ % 8;
  }
  void Skip(size_t count) { at_ += count; }
  unsigned Take(int count) {
    const unsigned value = Peek() & ((1u << count) - 1);
    Skip(count);
    return value;
  }
  const uint8_t* NextByte() { return in_ + (at_ = (at_ + 7) / 8 * 8) / 8; }
  bool Overrun() const { return at_ > end_; }

 private:
  const uint8_t* in_;
  size_t at_ = 0, end_;
};

enum Kind : uint32_t { kInvalid = 0, kPlain = 1 << 13, kMatch = 1 << 14, kEnd = 1 << 15 };

// What a code means: a base, plus the extra bits that follow the code's own. One word stays in a register.
class Symbol {
 public:
  Symbol() = default;
  constexpr Symbol(Kind kind, uint32_t base, uint32_t extra_bits = 0)
      : word_(base << 16 | kind | extra_bits) {}

  Symbol WithCode(uint32_t bits) const { return {Kind(word_ + (bits << 8) + bits), 0}; }
  bool Is(Kind kind) const { return word_ & kind; }
  unsigned base() const { return word_ >> 16; }
  unsigned bits() const { return word_ & 63; }  // of the code and the extra ones
  // Given the stream from the code on.
  unsigned Value(uint64_t stream) const {
    return base() + ((stream & ((1u << bits()) - 1)) >> (word_ >> 8 & 31));
  }

 private:
  uint32_t word_;
};

constexpr int kLiterals = 288, kDistances = 32, kLongestCode = 15;

constexpr auto kLiteralSymbols = [] {
  std::array<Symbol, kLiterals> symbols{};
  for (int i = 0; i < 256; ++i) symbols[i] = Symbol(kPlain, i);
  symbols[256] = Symbol(kEnd, 0);
  for (int i = 0, base = 3; i < 28; ++i) {
    const uint8_t extra = std::max(i / 4 - 1, 0);
    symbols[257 + i] = Symbol(kMatch, base, extra);
    base += 1 << extra;
  }
  symbols[285] = Symbol(kMatch, 258);
  return symbols;
}();

constexpr auto kDistanceSymbols = [] {
  std::array<Symbol, kDistances> symbols{};
  for (int i = 0, base = 1; i < 30; ++i) {
    const uint8_t extra = std::max(i / 2 - 1, 0);
    symbols[i] = Symbol(kMatch, base, extra);
    base += 1 << extra;
  }
  return symbols;
}();

// A canonical Huffman code. Codes of up to kTableBits are looked up, and the rare longer ones are searched.
template <int kTableBits>
class Code {
 public:
  // Returns false if the lengths ask for more codes than there are.
  bool Build(const uint8_t* lengths, int count, const Symbol* meanings) {
    uint16_t used[kLiterals];
    int used_count = 0;
    for (int i = 0; i < count; ++i) used[used_count] = i, used_count += lengths[i] != 0;
    std::fill_n(counts_, kLongestCode + 1, 0);
    for (int i = 0; i < used_count; ++i) ++counts_[lengths[used[i]]];
    int next[kLongestCode + 1] = {}, free_codes = 1;
    for (int bits = 1; bits <= kLongestCode; ++bits) {
      next[bits] = next[bits - 1] + counts_[bits - 1];
      if ((free_codes = 2 * free_codes - counts_[bits]) < 0) return false;
    }
    for (int i = 0; i < used_count; ++i) {
      const uint8_t bits = lengths[used[i]];
      sorted_[next[bits]++] = meanings[used[i]].WithCode(bits);
    }
    // The stream holds a code's first bit lowest. So a table for one more bit begins as two copies of the
    // last.
    table_[0] = {};
    for (unsigned bits = 1, code = 0, i = 0; bits <= kTableBits; ++bits, code *= 2) {
      std::copy_n(table_, 1 << (bits - 1), table_ + (1 << (bits - 1)));
      for (int left = counts_[bits]; left; --left) table_[Reversed(code++) >> (16 - bits)] = sorted_[i++];
    }
    return true;
  }

  Symbol Decode(uint64_t word) const {
    const Symbol symbol = table_[word & ((1 << kTableBits) - 1)];
    return __builtin_expect(symbol.bits() != 0, 1) ? symbol : Search(word);
  }

 private:
  static unsigned Reversed(unsigned x) {
    x = (x & 0x5555) << 1 | (x >> 1 & 0x5555);
    x = (x & 0x3333) << 2 | (x >> 2 & 0x3333);
    x = (x & 0x0f0f) << 4 | (x >> 4 & 0x0f0f);
    return __builtin_bswap16(x);
  }

  __attribute__((noinline)) Symbol Search(uint64_t word) const {
    const unsigned code = Reversed(word & 0xffff);
    for (unsigned bits = 1, first = 0, skipped = 0; bits <= kLongestCode; ++bits) {
      const unsigned rank = (code >> (16 - bits)) - first;
      if (rank < counts_[bits]) return sorted_[skipped + rank];
      skipped += counts_[bits];
      first = 2 * (first + counts_[bits]);
    }
    return {};
  }

  Symbol table_[1 << kTableBits], sorted_[kLiterals];
  uint16_t counts_[kLongestCode + 1];
};

struct Codes {
  Code<10> literals;
  Code<8> distances;
};

bool FixedCodes(Codes& codes) {
  uint8_t lengths[kLiterals + kDistances];
  for (int i = 0; i < kLiterals; ++i) lengths[i] = i < 144 || i >= 280 ? 8 : i < 256 ? 9 : 7;
  std::fill_n(lengths + kLiterals, kDistances, 5);
  return codes.literals.Build(lengths, kLiterals, kLiteralSymbols.data()) &&
         codes.distances.Build(lengths + kLiterals, kDistances, kDistanceSymbols.data());
}

bool ReadCodes(Bits& in, Codes& codes) {
  const int literals = 257 + in.Take(5), distances = 1 + in.Take(5), listed = 4 + in.Take(4);
  constexpr uint8_t kOrder[19] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
  uint8_t own_lengths[19] = {}, lengths[kLiterals + kDistances];
  for (int i = 0; i < listed; ++i) own_lengths[kOrder[i]] = in.Take(3);
  Code<7> code;  // of the lengths of the other two
  if (!code.Build(own_lengths, 19, kLiteralSymbols.data())) return false;
  for (int done = 0; done < literals + distances;) {
    const Symbol symbol = code.Decode(in.Peek());
    if (!symbol.Is(kPlain) || in.Overrun()) return false;
    in.Skip(symbol.bits());
    if (symbol.base() < 16) {
      lengths[done++] = symbol.base();
      continue;
    }
    const bool again = symbol.base() == 16;  // The other two are runs of zeros.
    const int run = again ? 3 + in.Take(2) : symbol.base() == 17 ? 3 + in.Take(3) : 11 + in.Take(7);
    if (done + run > literals + distances || (again && !done)) return false;
    std::fill_n(lengths + done, run, again ? lengths[done - 1] : 0);
    done += run;
  }
  return codes.literals.Build(lengths, literals, kLiteralSymbols.data()) &&
         codes.distances.Build(lengths + literals, distances, kDistanceSymbols.data());
}

// Repeats the bytes that lie `distance` back. It may write up to 63 bytes too many.
inline void CopyMatch(uint8_t* to, size_t distance, size_t length) {
  const uint8_t *from = to - distance, *const end = to + length;
  if (distance >= 16) {
    do {
      for (int i = 0; i < 64; i += 16) std::memcpy(to + i, from + i, 16);
    } while (from += 64, (to += 64) < end);
  } else if (distance == 1) {
    const uint8_t value = *from;
    do std::memset(to, value, 64);
    while ((to += 64) < end);
  } else {
    while (to < end) *to++ = *from++;
  }
}

// Returns the new end of the output, or null if the block is malformed.
__attribute__((noinline)) uint8_t* InflateBlock(Bits& bits, const Codes& codes, const uint8_t* start,
                                                uint8_t* out, const uint8_t* enough) {
  Bits in = bits;  // A copy stays in registers, since no store to `out` can change it.
  uint64_t word = in.Peek();
  Symbol first = codes.literals.Decode(word);
  while (out < enough && !in.Overrun()) {
    // Each branch looks the next symbol up as early as it can, in bits that it already has. A mispredicted
    // branch after that then costs less.
    const Symbol symbol = first;
    const int used = symbol.bits();
    in.Skip(used);
    if (symbol.Is(kPlain)) {
      first = codes.literals.Decode(word >> used);
      word = in.Peek();
      *out++ = symbol.base();
    } else if (symbol.Is(kMatch)) {
      const unsigned length = symbol.Value(word);
      word >>= used;
      const Symbol second = codes.distances.Decode(word);
      const size_t distance = second.Value(word);
      in.Skip(second.bits());
      word = in.Peek();
      first = codes.literals.Decode(word);
      if (!second.Is(kMatch) || distance > size_t(out - start)) return nullptr;
      CopyMatch(out, distance, length);
      out += length;
    } else if (symbol.Is(kEnd)) {
      break;
    } else {
      return nullptr;
    }
  }
  bits = in;
  return out;
}

uint8_t* CopyBlock(Bits& in, uint8_t* out, const uint8_t* enough) {
  const uint8_t* bytes = in.NextByte() + 4;
  const size_t length = in.Take(16), complement = in.Take(16);
  in.Skip(8 * length);
  if ((length ^ complement) != 0xffff || in.Overrun()) return nullptr;
  return std::copy_n(bytes, std::min(length, size_t(enough - out)), out);
}

}  // namespace

int64_t Inflate(const uint8_t* in_start, size_t in_bytes, uint8_t* start, size_t wanted) {
  Bits in(in_start, in_bytes);
  Codes codes;
  uint8_t *out = start, *const enough = start + wanted;
  for (bool last = false; !last && out < enough;) {
    last = in.Take(1);
    const unsigned type = in.Take(2);
    if (type == 0) {
      out = CopyBlock(in, out, enough);
    } else if (type == 1 ? FixedCodes(codes) : type == 2 && ReadCodes(in, codes)) {
      out = InflateBlock(in, codes, start, out, enough);
    } else {
      return -1;
    }
    if (!out || in.Overrun()) return -1;
  }
  return out - start;
}

}  // namespace batch_rl
