//! Random matrices, for the checks of the kernels.

use half::f16;
use plimsoll_model::config::ScaleType;
use rand::Rng;

use super::{BlockLayout, BlockPanels, PANEL_ROWS, PanelWriter, value_of};

impl BlockPanels {
    /// A whole matrix, in which every code and every factor occurs. No weight is much above `bound`.
    pub fn random(layout: &BlockLayout, bound: f32, rng: &mut impl Rng) -> Self {
        let scheme = layout.scheme;
        let mut matrix = Self::zeroed(layout, layout.panels());
        rng.fill_bytes(&mut matrix.codes);
        rng.fill_bytes(&mut matrix.levels);

        let codes = 0..=u8::MAX >> (8 - scheme.code_bits);
        let values = codes.map(|code| value_of(scheme, code).abs());
        let largest_factor =
            f32::from((1_u16 << scheme.factor_bits) - u16::from(scheme.factor_zero));
        let usual_min = bound / largest_factor / 2.0;
        let usual_scale = bound / largest_factor / values.fold(0.0, f32::max);

        let codes = matrix.codes.chunks_mut(layout.panel_code_bytes());
        for (codes, levels) in codes.zip(matrix.levels.chunks_mut(layout.panel_level_bytes())) {
            let mut panel = PanelWriter {
                layout,
                codes,
                levels,
            };
            for index in 0..layout.blocks() * PANEL_ROWS {
                let block = index / PANEL_ROWS;
                let lane = index % PANEL_ROWS;
                let scale = usual_scale * rng.random_range(0.3..1.2);
                match scheme.scale {
                    ScaleType::PowerOfTwo => {
                        panel.put_scale(lane, block, [(128.5 + scale.log2()) as u8]);
                    }
                    ScaleType::F16 => {
                        panel.put_scale(lane, block, f16::from_f32(scale).to_le_bytes());
                    }
                    ScaleType::F32 => panel.put_scale(lane, block, scale.to_le_bytes()),
                }
                if scheme.has_min {
                    let min = usual_min * rng.random_range(0.3..1.2);
                    panel.put_min(lane, block, f16::from_f32(min));
                }
            }
        }
        matrix
    }
}
