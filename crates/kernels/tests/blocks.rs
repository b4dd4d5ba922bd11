//! The layout of blocks and its reference decoder, against each format's own definition.
#![cfg(test)]

use std::path::Path;

use plimsoll_kernels::blocks::{BlockLayout, BlockPanels, PanelWriter, fp8_value, put_ggml_row};
use plimsoll_model::{config::BlockType, gguf::Gguf};

/// The file has random blocks of each type, and what the `gguf` package decodes them to.
#[test]
fn every_ggml_type_decodes_exactly_as_the_gguf_package_does() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/gguf/types.gguf");
    let file = Gguf::open(&path).unwrap();
    for (block_type, _, name) in BlockType::GGML {
        let blocks = file.tensor(name).unwrap();
        let decoded = file.tensor(&format!("{name}.decoded")).unwrap();
        let &[rows, columns] = blocks.shape() else {
            panic!("{name} is not a matrix");
        };
        let layout = BlockLayout::new(block_type, 16, columns);
        let mut panel = BlockPanels::zeroed(&layout, 1);
        let row_bytes = blocks.read().unwrap().len() / rows;
        assert_eq!(panel.codes.len() + panel.levels.len(), 16 * row_bytes);

        for lane in 0..16 {
            let mut writer = PanelWriter {
                layout: &layout,
                codes: &mut panel.codes,
                levels: &mut panel.levels,
            };
            let row = lane % rows;
            put_ggml_row(&mut writer, lane, &blocks.read_rows(row..row + 1).unwrap());
        }
        for lane in 0..16 {
            let row = lane % rows;
            let bytes = decoded.read_rows(row..row + 1).unwrap();
            let expected = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
            let mut weights = vec![0.0; columns];
            layout.decode_row(&panel.codes, &panel.levels, lane, &mut weights);
            assert_eq!(weights, Vec::from_iter(expected), "{name}, lane {lane}");
        }
    }
}

#[test]
fn fp8_has_four_bits_of_exponent_with_a_bias_of_seven() {
    for code in 0..0x7F_u32 {
        let exponent = (code >> 3) as i32;
        let fraction = (code & 7) as f32 / 8.0;
        let expected = match exponent {
            0 => fraction * 2_f32.powi(-6),
            _ => (1.0 + fraction) * 2_f32.powi(exponent - 7),
        };
        assert_eq!(fp8_value(code), expected);
        assert_eq!(fp8_value(code | 0x80), -expected);
    }
}
