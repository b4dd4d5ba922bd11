//! GGML's own layout of each type of block, as a GGUF file has it.

use std::array;

use half::f16;
use plimsoll_model::config::BlockType;

use super::PanelWriter;

/// Writes one row of a GGUF tensor into a panel of the same type.
pub fn put_ggml_row(panel: &mut PanelWriter, lane: usize, row: &[u8]) {
    let row = Row { panel, lane, row };
    match row.panel.layout.block_type {
        BlockType::Q8_0 => row.put(q8_0),
        BlockType::Q4_0 | BlockType::Iq4Nl => row.put(q4_0),
        BlockType::Q4_1 => row.put(q4_1),
        BlockType::Q5_0 => row.put(q5_0),
        BlockType::Q5_1 => row.put(q5_1),
        BlockType::Q2K => row.put(q2_k),
        BlockType::Q3K => row.put(q3_k),
        BlockType::Q4K => row.put(q4_k),
        BlockType::Q5K => row.put(q5_k),
        BlockType::Q6K => row.put(q6_k),
        BlockType::Iq4Xs => row.put(iq4_xs),
        BlockType::Mxfp4 => row.put(mxfp4),
        // No GGUF file that Plimsoll opens has this type.
        BlockType::Fp8 { .. } => {}
    }
}

/// One block, with a byte for each code and for each factor.
struct Block<const COLUMNS: usize, const FACTORS: usize = 0, const SCALE_BYTES: usize = 2> {
    scale: [u8; SCALE_BYTES],
    min: Option<f16>,
    factors: [u8; FACTORS],
    codes: [u8; COLUMNS],
}

struct Row<'a, 'p> {
    panel: &'a mut PanelWriter<'p>,
    lane: usize,
    row: &'a [u8],
}

impl Row<'_, '_> {
    fn put<const BYTES: usize, const COLUMNS: usize, const FACTORS: usize, const SCALE: usize>(
        self,
        read: impl Fn(&[u8; BYTES]) -> Block<COLUMNS, FACTORS, SCALE>,
    ) {
        let Self { panel, lane, row } = self;
        for (index, block) in row.as_chunks().0.iter().map(read).enumerate() {
            panel.put_codes(lane, index * COLUMNS, &block.codes);
            panel.put_scale(lane, index, block.scale);
            if let Some(min) = block.min {
                panel.put_min(lane, index, min);
            }
            if FACTORS > 0 {
                panel.put_factors(lane, index, &block.factors);
            }
        }
    }
}

/// Takes numbers of `BITS` bits out of runs of `RUN` bytes. A run gives the lowest bits of all its
/// bytes first, and then the next bits of them all.
#[inline(always)]
fn unpack<const COUNT: usize, const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; COUNT] {
    let mut numbers = [0; COUNT];
    let (runs, _) = bytes[..COUNT * BITS / 8].as_chunks::<RUN>();
    for (pass, numbers) in numbers.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let run = &runs[pass * BITS / 8];
        for (number, byte) in numbers.iter_mut().zip(run) {
            *number = (byte >> (pass * BITS % 8)) & ((1 << BITS) - 1);
        }
    }
    numbers
}

#[inline(always)]
fn joined<const COUNT: usize>(low: [u8; COUNT], low_bits: u8, high: [u8; COUNT]) -> [u8; COUNT] {
    array::from_fn(|index| low[index] | (high[index] << low_bits))
}

/// Signed bytes, plus 128.
#[inline(always)]
fn unsigned<const COUNT: usize>(bytes: &[u8]) -> [u8; COUNT] {
    let bytes = &bytes[..COUNT];
    array::from_fn(|index| bytes[index] ^ 0x80)
}

#[inline(always)]
fn pair(bytes: &[u8]) -> [u8; 2] {
    [bytes[0], bytes[1]]
}

#[inline(always)]
fn half(bytes: &[u8]) -> f16 {
    f16::from_le_bytes(pair(bytes))
}

#[inline(always)]
fn plain(bytes: &[u8], min: Option<f16>, codes: [u8; 32]) -> Block<32> {
    Block {
        scale: pair(bytes),
        min,
        factors: [],
        codes,
    }
}

fn q8_0(bytes: &[u8; 34]) -> Block<32> {
    plain(bytes, None, unsigned(&bytes[2..]))
}

fn q4_0(bytes: &[u8; 18]) -> Block<32> {
    plain(bytes, None, unpack::<_, 4, 16>(&bytes[2..]))
}

/// This type and Q5_1 add their min, and the others subtract it.
fn q4_1(bytes: &[u8; 20]) -> Block<32> {
    let min = -half(&bytes[2..]);
    plain(bytes, Some(min), unpack::<_, 4, 16>(&bytes[4..]))
}

#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    joined(unpack::<_, 4, 16>(&bytes[4..]), 4, unpack::<_, 1, 1>(bytes))
}

fn q5_0(bytes: &[u8; 22]) -> Block<32> {
    plain(bytes, None, five_bits(&bytes[2..]))
}

fn q5_1(bytes: &[u8; 24]) -> Block<32> {
    plain(bytes, Some(-half(&bytes[2..])), five_bits(&bytes[4..]))
}

fn q2_k(bytes: &[u8; 84]) -> Block<256, 32> {
    Block {
        scale: pair(&bytes[80..]),
        min: Some(half(&bytes[82..])),
        factors: unpack::<_, 4, 1>(bytes),
        codes: unpack::<_, 2, 32>(&bytes[16..]),
    }
}

fn q3_k(bytes: &[u8; 110]) -> Block<256, 16> {
    let low_factors = unpack::<_, 4, 8>(&bytes[96..]);
    let low_codes = unpack::<_, 2, 32>(&bytes[32..]);
    Block {
        scale: pair(&bytes[108..]),
        min: None,
        factors: joined(low_factors, 4, unpack::<_, 2, 4>(&bytes[104..])),
        codes: joined(low_codes, 2, unpack::<_, 1, 32>(bytes)),
    }
}

/// Q4_K and Q5_K begin alike. The factors of the first four groups have a byte each, whose top bits
/// belong to the last four groups.
#[inline(always)]
fn with_six_bit_factors(bytes: &[u8], codes: [u8; 256]) -> Block<256, 16> {
    let packed = &bytes[4..16];
    let factor = |number: usize| {
        let group = number / 2;
        let own_byte = packed[number % 2 * 4 + group % 4];
        if group < 4 {
            return own_byte & 63;
        }
        let low = (packed[4 + group] >> (number % 2 * 4)) & 15;
        low | ((own_byte >> 6) << 4)
    };
    Block {
        scale: pair(bytes),
        min: Some(half(&bytes[2..])),
        factors: array::from_fn(factor),
        codes,
    }
}

fn q4_k(bytes: &[u8; 144]) -> Block<256, 16> {
    with_six_bit_factors(bytes, unpack::<_, 4, 32>(&bytes[16..]))
}

fn q5_k(bytes: &[u8; 176]) -> Block<256, 16> {
    let low_codes = unpack::<_, 4, 32>(&bytes[48..]);
    with_six_bit_factors(
        bytes,
        joined(low_codes, 4, unpack::<_, 1, 32>(&bytes[16..])),
    )
}

fn q6_k(bytes: &[u8; 210]) -> Block<256, 16> {
    let low_codes = unpack::<_, 4, 64>(bytes);
    Block {
        scale: pair(&bytes[208..]),
        min: None,
        factors: unsigned(&bytes[192..]),
        codes: joined(low_codes, 4, unpack::<_, 2, 32>(&bytes[128..])),
    }
}

fn iq4_xs(bytes: &[u8; 136]) -> Block<256, 8> {
    let low_factors = unpack::<_, 4, 1>(&bytes[4..]);
    Block {
        scale: pair(bytes),
        min: None,
        factors: joined(low_factors, 4, unpack::<_, 2, 1>(&bytes[2..])),
        codes: unpack::<_, 4, 16>(&bytes[8..]),
    }
}

fn mxfp4(bytes: &[u8; 17]) -> Block<32, 0, 1> {
    Block {
        scale: [bytes[0]],
        min: None,
        factors: [],
        codes: unpack::<_, 4, 16>(&bytes[1..]),
    }
}
