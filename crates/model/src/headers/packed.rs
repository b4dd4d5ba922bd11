//! Finds the tensors of a packed module, in each format.

use safetensors::Dtype::{F8_E4M3, I8, I32, U8};

use super::{Headers, StoredTensor, StoredType};
use crate::{
    Dtype, ModelError,
    config::{Bits, BlockType, Encoding, ModelSpec, Module, QuantScheme, fp8},
    format::Format,
};

/// One module of a GPTQ or AWQ checkpoint. All but its scales are 32-bit words.
pub struct PackedTensors<'a> {
    pub codes: &'a StoredTensor,
    pub zeros: &'a StoredTensor,
    pub scales: (&'a StoredTensor, Dtype),
    /// The group of each column.
    pub groups: Option<&'a StoredTensor>,
}

/// One module in MXFP4.
pub struct Mxfp4Tensors<'a> {
    /// `[outputs, blocks, 16]`: of two codes in a byte, the first has the low bits.
    pub codes: &'a StoredTensor,
    /// `[outputs, blocks]`
    pub exponents: &'a StoredTensor,
}

/// One module in FP8 or compressed-tensors. Its shapes and types say how it is encoded.
pub struct ScaledTensors<'a> {
    pub encoding: Encoding,
    /// A row of codes for each output. Integers are signed bytes, or else they are unsigned and fill
    /// 32-bit words from the low bits up.
    pub codes: &'a StoredTensor,
    /// A row of scales for every `rows_per_scale` outputs.
    pub scales: (&'a StoredTensor, Dtype),
    pub rows_per_scale: usize,
    pub scales_per_row: usize,
    /// A zero point for each scale. These may be in words too, along the outputs.
    pub zeros: Option<&'a StoredTensor>,
    /// The group of each column.
    pub groups: Option<&'a StoredTensor>,
}

/// What a format's loader needs to know beyond a module's own tensors.
#[derive(Debug, Clone, Copy)]
pub struct FormatSettings {
    pub format: Format,
    stated_scheme: Option<QuantScheme>,
    stated_block: Option<[usize; 2]>,
    act_order: bool,
}

impl FormatSettings {
    pub fn of(spec: &ModelSpec) -> Self {
        Self {
            format: spec.format,
            stated_scheme: spec.stated_scheme,
            stated_block: spec.stated_block,
            act_order: spec.act_order,
        }
    }

    fn has_scaled_modules(self) -> bool {
        matches!(self.format, Format::Fp8 | Format::CompressedTensors { .. })
    }
}

impl Headers {
    /// How the checkpoint's tensors say that a module is encoded, if they say.
    pub(crate) fn stored_encoding(
        &self,
        settings: FormatSettings,
        module: &Module,
        inputs: usize,
    ) -> Result<Option<Encoding>, ModelError> {
        if self.part(module, "qweight").is_some() {
            let packed = |scheme| Encoding::affine(scheme, inputs);
            return Ok(Some(
                settings.stated_scheme.map_or(Encoding::Floats, packed),
            ));
        }
        let weight = self.part(module, "weight");
        if weight.is_some_and(|weight| weight.float_type().is_some()) {
            return Ok(Some(Encoding::Floats));
        }
        if settings.has_scaled_modules() {
            let has_codes = weight.or(self.part(module, "weight_packed")).is_some();
            let found = has_codes.then(|| self.find_scaled(settings, module, inputs));
            return Ok(found.transpose()?.map(|tensors| tensors.encoding));
        }
        Ok(weight.map(|weight| match weight.dtype {
            StoredType::Blocks(block_type) => Encoding::Blocks(block_type),
            StoredType::Plain(_) => Encoding::Floats,
        }))
    }

    /// Fails unless the checkpoint has the tensors of a packed module, in the right shapes.
    pub(super) fn check_packed(
        &self,
        settings: FormatSettings,
        module: &Module,
        inputs: usize,
    ) -> Result<(), ModelError> {
        match (settings.format, module.encoding) {
            (_, Encoding::Floats) => Ok(()),
            _ if settings.has_scaled_modules() => {
                self.find_scaled(settings, module, inputs).map(drop)
            }
            (Format::Mxfp4, _) => self.find_mxfp4(module, inputs).map(drop),
            (_, Encoding::Blocks(_)) => self.find_ggml(module, inputs).map(drop),
            (_, Encoding::Affine(scheme)) => {
                self.find_packed(settings, module, inputs, scheme).map(drop)
            }
        }
    }

    /// A module of a GGUF file.
    pub fn find_ggml(&self, module: &Module, inputs: usize) -> Result<&StoredTensor, ModelError> {
        let name = format!("{}.weight", module.name);
        self.shaped(&name, &[module.stored_rows(), inputs])
    }

    /// A module in GPTQ or AWQ.
    pub fn find_packed(
        &self,
        settings: FormatSettings,
        module: &Module,
        inputs: usize,
        scheme: QuantScheme,
    ) -> Result<PackedTensors<'_>, ModelError> {
        let words = |part, shape: &[usize]| self.typed(module, part, shape, I32);
        let outputs = module.stored_rows();
        let groups = scheme.groups(inputs);
        let output_words = outputs.div_ceil(scheme.bits.per_word());
        // AWQ packs codes into words along the outputs, and GPTQ along the inputs.
        let qweight_shape = match settings.format {
            Format::Awq => [inputs, output_words],
            _ => [inputs.div_ceil(scheme.bits.per_word()), outputs],
        };
        let needs_order = settings.act_order && groups > 1;
        let has_order =
            settings.format.may_reorder_columns() && self.part(module, "g_idx").is_some();
        let order = (needs_order || has_order).then(|| words("g_idx", &[inputs]));
        Ok(PackedTensors {
            codes: words("qweight", &qweight_shape)?,
            zeros: words("qzeros", &[groups, output_words])?,
            scales: self.find(&format!("{}.scales", module.name), &[groups, outputs])?,
            groups: order.transpose()?,
        })
    }

    pub fn find_mxfp4(
        &self,
        module: &Module,
        inputs: usize,
    ) -> Result<Mxfp4Tensors<'_>, ModelError> {
        let block = BlockType::Mxfp4.scheme().block;
        let blocks = inputs / block;
        Ok(Mxfp4Tensors {
            codes: self.typed(module, "blocks", &[module.outputs, blocks, block / 2], U8)?,
            exponents: self.typed(module, "scales", &[module.outputs, blocks], U8)?,
        })
    }

    /// A module in FP8 or compressed-tensors.
    pub fn find_scaled(
        &self,
        settings: FormatSettings,
        module: &Module,
        inputs: usize,
    ) -> Result<ScaledTensors<'_>, ModelError> {
        let outputs = module.stored_rows();
        let (codes, bits) = self.scaled_codes(module, inputs)?;
        let scales = match self.part(module, "weight_scale_inv") {
            Some(scales) => scales,
            None => self.required(&format!("{}.weight_scale", module.name))?,
        };
        let grid = ScaleGrid::of(scales, [outputs, inputs], settings.stated_block)?;
        let [rows_per_scale, group] = grid.block;
        let encoding = match bits {
            Some(bits) => Encoding::affine(QuantScheme { bits, group }, inputs),
            None => fp8(&module.name, group, inputs).map_err(|problem| codes.refuse(problem))?,
        };

        let mut zeros = None;
        if let Some((bits, stored)) = bits.zip(self.part(module, "weight_zero_point")) {
            let part = "weight_zero_point";
            zeros = Some(if stored.is_in_words() {
                let words = grid.rows.div_ceil(bits.per_word());
                self.typed(module, part, &[words, grid.columns], I32)?
            } else {
                self.typed(module, part, &scales.shape, I8)?
            });
        }
        let has_order = settings.format.may_reorder_columns()
            && bits.is_some()
            && self.part(module, "weight_g_idx").is_some();
        let order = has_order.then(|| self.typed(module, "weight_g_idx", &[inputs], I32));
        Ok(ScaledTensors {
            encoding,
            codes,
            scales: (scales, scales.require_floats()?),
            rows_per_scale,
            scales_per_row: grid.columns,
            zeros,
            groups: order.transpose()?,
        })
    }

    /// The codes, and their bits if they are integers.
    fn scaled_codes(
        &self,
        module: &Module,
        inputs: usize,
    ) -> Result<(&StoredTensor, Option<Bits>), ModelError> {
        let outputs = module.stored_rows();
        if let Some(packed) = self.part(module, "weight_packed") {
            let shape_in = |bits: Bits| [outputs, inputs.div_ceil(bits.per_word())];
            let bits = if packed.shape == shape_in(Bits::Eight) {
                Bits::Eight
            } else {
                Bits::Four
            };
            let codes = self.typed(module, "weight_packed", &shape_in(bits), I32)?;
            return Ok((codes, Some(bits)));
        }
        let codes = self.shaped(&format!("{}.weight", module.name), &[outputs, inputs])?;
        match codes.dtype {
            StoredType::Plain(I8) => Ok((codes, Some(Bits::Eight))),
            StoredType::Plain(F8_E4M3) => Ok((codes, None)),
            other => Err(codes.refuse(format!("is {other}, but must be {F8_E4M3} or {I8}"))),
        }
    }

    fn part(&self, module: &Module, part: &str) -> Option<&StoredTensor> {
        self.get(&format!("{}.{part}", module.name))
    }

    fn typed(
        &self,
        module: &Module,
        part: &str,
        shape: &[usize],
        dtype: safetensors::Dtype,
    ) -> Result<&StoredTensor, ModelError> {
        let tensor = self.shaped(&format!("{}.{part}", module.name), shape)?;
        if tensor.dtype != StoredType::Plain(dtype) {
            return Err(tensor.refuse(format!("is {}, but must be {dtype}", tensor.dtype)));
        }
        Ok(tensor)
    }
}

/// How a tensor of scales covers a matrix: with one scale, one for each row, or one for each block.
struct ScaleGrid {
    rows: usize,
    columns: usize,
    /// The matrix's rows and columns that share a scale.
    block: [usize; 2],
}

impl ScaleGrid {
    fn of(
        scales: &StoredTensor,
        matrix: [usize; 2],
        stated_block: Option<[usize; 2]>,
    ) -> Result<Self, ModelError> {
        let counts = match scales.shape[..] {
            [] => [1, 1],
            [rows] => [rows, 1],
            [rows, columns] | [rows, 1, columns, 1] => [rows, columns],
            _ => [0, 0],
        };
        // Only the settings can say how large a block is, if the last one is not whole.
        let block_along = |axis: usize| {
            let (size, count) = (matrix[axis], counts[axis]);
            let stated = stated_block.map(|block| block[axis]);
            let covers = |&block: &usize| block > 0 && size.div_ceil(block) == count;
            let even = size
                .checked_div(count)
                .filter(|block| block * count == size);
            stated.filter(covers).or(even)
        };
        let (Some(block_rows), Some(block_columns)) = (block_along(0), block_along(1)) else {
            return Err(scales.refuse(format!(
                "has shape {:?}, which does not divide a matrix of {matrix:?}",
                scales.shape
            )));
        };
        Ok(Self {
            rows: counts[0],
            columns: counts[1],
            block: [block_rows, block_columns],
        })
    }
}
