// The decoder of GGML's types, MXFP4 and FP8. src/blocks/mod.rs describes their layout, and
// BlockScheme in the model's crate the constants:
//
//   weight = scale × factor × (value − ZERO) − min × min_factor
//
// Neighbouring rows lie side by side, so one load serves both of a lane's rows.
#pragma once

// Where a number's low bits and its high bits are, among kCount numbers of kBits bits.
template <u32 kBits, u32 kCount>
struct Planes {
  static constexpr u32 kLow = kBits >= 8 ? 8 : kBits >= 4 ? 4 : 2;
  static constexpr u32 kHigh = kBits - kLow;

  static DEVICE u32 low_line(u32 number) { return number * kLow / 8; }
  static DEVICE u32 high_line(u32 number) { return kCount * kLow / 8 + number * kHigh / 8; }

  // Each byte of the two words gives a number of its own.
  static DEVICE u32 join(u32 number, u32 low, u32 high) {
    constexpr u32 kEachByte = 0x01010101;
    return (low >> (number * kLow % 8) & kEachByte * ((1u << kLow) - 1)) |
           (high >> (number * kHigh % 8) & kEachByte * ((1u << kHigh) - 1)) << kLow;
  }
};

// Replaces each of four 4-bit codes with its entry in the table.
DEVICE u32 look_up(u32 codes) {
  const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420);
  const u32 from_first_half = __byte_perm(TABLE_0, TABLE_1, nibbles & 0x7777);
  const u32 from_second_half = __byte_perm(TABLE_2, TABLE_3, nibbles & 0x7777);
  return __byte_perm(from_first_half, from_second_half, 0x3210 | (nibbles & 0x8888) >> 1);
}

// The value of one byte of a word, less the zero.
DEVICE float value_of(u32 word, u32 byte) {
  if (IS_FP8) {
    // The code's sign, exponent and mantissa make a float that is its value times 2^-120.
    const u32 code = word >> (8 * byte);
    return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
  }
  // These are the bits of 2^23 + the byte, which saves a slow conversion from an integer.
  return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + byte)) - (0x1p23f + ZERO);
}

struct Fragment {
  static constexpr u32 kFactorsPerGroup = FACTOR_BITS == 0 ? 0 : 1 + HAS_MIN;
  static constexpr u32 kFactors = BLOCK_COLUMNS / GROUP_COLUMNS * kFactorsPerGroup;
  static constexpr u32 kFloatBytes = SCALE_BYTES + 2 * HAS_MIN;
  static constexpr u32 kLevelBytes = kFloatBytes + kFactors * FACTOR_BITS / 8;

  // Each is indexed by the chunk and then by the half. A quad is the codes of four columns.
  u32 quads[2][2][2];
  float scales[2][2], mins[2][2];

  DEVICE void load(const Matrix& matrix, u32 tile, u32 block, u32 for_lane) {
    const u32 chunks = matrix.columns / kChunkColumns;
    const u32 blocks = (matrix.columns + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
#pragma unroll
    for (u32 chunk = 0; chunk < 2; chunk++) {
      // A chunk past the end repeats the last one, and meets only zeros.
      const u32 index = min(2 * block + chunk, chunks - 1);
      const u64* lines =
          reinterpret_cast<const u64*>(matrix.data) + (u64(tile) * chunks + index) * BITS * 8;
      load_codes(chunk, lines + for_lane / 4, for_lane % 4 * 2);

      const u32 column = index * kChunkColumns + for_lane % 4 * 8;
      const u16* levels = static_cast<const u16*>(matrix.levels) +
                          (u64(tile) * blocks + column / BLOCK_COLUMNS) * kLevelBytes * 8;
      load_floats(chunk, levels, for_lane / 4);
#if FACTOR_BITS > 0
      apply_factors(chunk, levels + kFloatBytes * 8 + for_lane / 4,
                    column % BLOCK_COLUMNS / GROUP_COLUMNS);
#endif
    }
  }

  DEVICE Vector decode(u32 chunk, u32 half) const {
    float weights[8];
#pragma unroll
    for (u32 quad = 0; quad < 2; quad++) {
      const u32 codes = quads[chunk][half][quad];
      const u32 values = HAS_TABLE ? look_up(codes) : codes;
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        weights[4 * quad + i] = fmaf(value_of(values, i), scales[chunk][half], -mins[chunk][half]);
    }
    return {{pack(weights[0], weights[1]), pack(weights[2], weights[3]),
             pack(weights[4], weights[5]), pack(weights[6], weights[7])}};
  }

 private:
  // A line has a u64 for each pair of rows.
  DEVICE void load_codes(u32 chunk, const u64* lines, u32 first_quad) {
    using Codes = Planes<BITS, 8>;
    u64 low[2];
    low[0] = load_once(lines + 8 * Codes::low_line(first_quad));
    low[1] = BITS == 8 ? load_once(lines + 8 * Codes::low_line(first_quad + 1)) : low[0];
    const u64 high = Codes::kHigh ? load_once(lines + 8 * Codes::high_line(first_quad)) : 0;
#pragma unroll
    for (u32 half = 0; half < 2; half++)
#pragma unroll
      for (u32 i = 0; i < 2; i++)
        quads[chunk][half][i] =
            Codes::join(first_quad + i, u32(low[i] >> (32 * half)), u32(high >> (32 * half)));
  }

  DEVICE void load_floats(u32 chunk, const u16* levels, u32 pair) {
    const u64 scale_bits = SCALE_BYTES == 4   ? reinterpret_cast<const u64*>(levels)[pair]
                           : SCALE_BYTES == 2 ? reinterpret_cast<const u32*>(levels)[pair]
                                              : levels[pair];
    const u32 min_bits = HAS_MIN ? reinterpret_cast<const u32*>(levels + SCALE_BYTES * 8)[pair] : 0;
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const u32 bits = u32(scale_bits >> (8 * SCALE_BYTES * half));
      const u32 exponent = bits & 0xFF;
      const u32 power_of_two = exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23;
      scales[chunk][half] = SCALE_BYTES == 2
                                ? f16_to_float(u16(bits))
                                : __uint_as_float(SCALE_BYTES == 4 ? bits : power_of_two);
      mins[chunk][half] = HAS_MIN ? f16_to_float(u16(min_bits >> (16 * half))) : 0.0f;
    }
  }

#if FACTOR_BITS > 0
  // A line has a u16 for each pair of rows. A group's two factors share their bytes.
  DEVICE void apply_factors(u32 chunk, const u16* lines, u32 group) {
    using Factors = Planes<FACTOR_BITS, kFactors>;
    const u32 number = group * kFactorsPerGroup;
    const u32 low = lines[8 * Factors::low_line(number)];
    const u32 high = Factors::kHigh ? lines[8 * Factors::high_line(number)] : 0;
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const u32 factor = Factors::join(number, low, high) >> (8 * half) & 0xFF;
      scales[chunk][half] *= float(int(factor) - int(FACTOR_ZERO));
      if (HAS_MIN)
        mins[chunk][half] *= float(Factors::join(number + 1, low, high) >> (8 * half) & 0xFF);
    }
  }
#endif
};
