//! The formats that weights arrive in. The worker has the code that reads the tensors of each.

mod at_load;

pub use self::at_load::Quantize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// No module is packed.
    Floats,
    /// This version of GPTQ stores each zero less one.
    GptqV1,
    GptqV2,
    Awq,
    Mxfp4,
    Fp8,
    CompressedTensors {
        has_act_order: bool,
    },
    /// A GGUF file, with llama.cpp's name for its mixture of types, such as "Q4_K_M".
    Gguf(&'static str),
    /// The checkpoint has floats, which `--quantize` packs.
    AtLoad(Quantize),
}

/// What a format may have done to a matrix's columns. A matmul must do the same to its input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ColumnTransform {
    None,
    /// Each module may have its own order of columns, which GPTQ calls act-order.
    Reorder,
    /// Each column is scaled, and blocks of columns are rotated, alike for all stacked modules.
    Mix,
}

impl Format {
    /// The name of a packed format, such as "GPTQ" or "int8".
    pub fn name(self) -> Option<String> {
        Some(match self {
            Self::Floats => return None,
            Self::GptqV1 | Self::GptqV2 => "GPTQ".to_owned(),
            Self::Awq => "AWQ".to_owned(),
            Self::Mxfp4 => "MXFP4".to_owned(),
            Self::Fp8 => "FP8".to_owned(),
            Self::CompressedTensors { .. } => "compressed-tensors".to_owned(),
            Self::Gguf(mixture) => format!("GGUF {mixture}"),
            Self::AtLoad(choice) => choice.to_string(),
        })
    }

    /// Whether the checkpoint's own tensors are packed.
    pub fn is_stored_packed(self) -> bool {
        !matches!(self, Self::Floats | Self::AtLoad(_))
    }

    pub fn column_transform(self) -> ColumnTransform {
        match self {
            Self::GptqV1 | Self::GptqV2 => ColumnTransform::Reorder,
            Self::CompressedTensors { has_act_order } if has_act_order => ColumnTransform::Reorder,
            Self::AtLoad(_) => ColumnTransform::Mix,
            _ => ColumnTransform::None,
        }
    }

    pub(crate) fn may_reorder_columns(self) -> bool {
        self.column_transform() == ColumnTransform::Reorder
    }
}
