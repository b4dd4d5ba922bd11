//! Weights in [blocks](plimsoll_kernels::blocks), which are read straight into their final layout.

use plimsoll_kernels::{
    blocks::{BlockLayout, BlockPanels, PanelWriter},
    sizes::KERNEL_TILE_ROWS,
};
use plimsoll_plan::PIECE_WEIGHTS;

use crate::{Result, threads};

/// A matrix of blocks that is read a panel at a time.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    pub layout: BlockLayout,
    /// Fills the panel with this index, which starts as zeros.
    pub read: &'a (dyn Fn(usize, PanelWriter) -> Result<()> + Sync),
}

impl Blocks<'_> {
    /// Fills as many panels as the slices hold, from `first_panel` on.
    pub fn read_into(&self, first_panel: usize, codes: &mut [u8], levels: &mut [u8]) -> Result<()> {
        let layout = &self.layout;
        let codes = codes.chunks_mut(layout.panel_code_bytes());
        let levels = levels.chunks_mut(layout.panel_level_bytes());
        let panels = codes.zip(levels).map(|(codes, levels)| PanelWriter {
            layout,
            codes,
            levels,
        });
        threads::try_for_each((first_panel..).zip(panels), |(index, panel)| {
            (self.read)(index, panel)
        })
    }

    /// Each piece of the matrix, with the index of its first panel.
    pub fn pieces(&self) -> impl Iterator<Item = Result<(usize, BlockPanels)>> {
        let layout = self.layout;
        // A weight takes a quarter of an f32's room at most.
        let piece_panels = (4 * PIECE_WEIGHTS / KERNEL_TILE_ROWS / layout.columns).max(1);
        (0..layout.panels())
            .step_by(piece_panels)
            .map(move |first| {
                let mut piece =
                    BlockPanels::zeroed(&layout, piece_panels.min(layout.panels() - first));
                self.read_into(first, &mut piece.codes, &mut piece.levels)?;
                Ok((first, piece))
            })
    }
}
