//! The model as Triton's clients see it: its version, and the tensors that it takes and gives.

use plimsoll_proto::{
    Failure,
    kserve::{self as proto, DataType, model_metadata_response::TensorMetadata},
};

const PLATFORM: &str = "plimsoll";
pub const VERSION: &str = "1";

pub fn check_version(version: &str) -> Result<(), Failure> {
    match version {
        "" | VERSION => Ok(()),
        _ => Err(Failure::invalid(
            "model_version",
            format!(
                "is {}, but the only version is {VERSION:?}",
                Failure::quote(version)
            ),
        )),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tensor {
    pub name: &'static str,
    kind: DataType,
}

const fn tensor(name: &'static str, kind: DataType) -> Tensor {
    Tensor { name, kind }
}

pub const TEXT_INPUT: Tensor = tensor("text_input", DataType::TypeString);
pub const STREAM: Tensor = tensor("stream", DataType::TypeBool);
pub const SAMPLING: Tensor = tensor("sampling_parameters", DataType::TypeString);
pub const EXCLUDE_INPUT: Tensor = tensor("exclude_input_in_output", DataType::TypeBool);
pub const IMAGE: Tensor = tensor("image", DataType::TypeString);
pub const TEXT_OUTPUT: Tensor = tensor("text_output", DataType::TypeString);
pub const FINISH_REASON: Tensor = tensor("finish_reason", DataType::TypeString);
pub const INPUT_TOKENS: Tensor = tensor("num_input_tokens", DataType::TypeUint32);
pub const OUTPUT_TOKENS: Tensor = tensor("num_output_tokens", DataType::TypeUint32);
pub const CUMULATIVE_LOGPROB: Tensor = tensor("cumulative_logprob", DataType::TypeFp32);
pub const LOGPROBS: Tensor = tensor("logprobs", DataType::TypeString);

const fn switch(name: &'static str) -> Tensor {
    tensor(name, DataType::TypeBool)
}

/// Inputs that each ask for one more output.
pub const SWITCHES: [(Tensor, Tensor); 5] = [
    (switch("return_finish_reason"), FINISH_REASON),
    (switch("return_num_input_tokens"), INPUT_TOKENS),
    (switch("return_num_output_tokens"), OUTPUT_TOKENS),
    (switch("return_cumulative_logprob"), CUMULATIVE_LOGPROB),
    (switch("return_logprobs"), LOGPROBS),
];
pub const INPUTS: [Tensor; 10] = [
    TEXT_INPUT,
    STREAM,
    SAMPLING,
    EXCLUDE_INPUT,
    SWITCHES[0].0,
    SWITCHES[1].0,
    SWITCHES[2].0,
    SWITCHES[3].0,
    SWITCHES[4].0,
    IMAGE,
];
pub const OUTPUTS: [Tensor; 6] = [
    TEXT_OUTPUT,
    FINISH_REASON,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    CUMULATIVE_LOGPROB,
    LOGPROBS,
];

/// Takes the next element off the raw contents of a BYTES tensor, where each follows its length.
pub fn take_element<'a>(raw: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = raw.split_first_chunk()?;
    let (element, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *raw = rest;
    Some(element)
}

impl Tensor {
    pub fn datatype(self) -> &'static str {
        match self.kind {
            DataType::TypeBool => "BOOL",
            DataType::TypeUint32 => "UINT32",
            DataType::TypeFp32 => "FP32",
            DataType::TypeString | DataType::TypeInvalid => "BYTES",
        }
    }

    /// A size of -1 stands for one element for each choice, or for each image.
    fn shape(self) -> Vec<i64> {
        let is_scalar = (INPUTS.contains(&self) && self != IMAGE) || self == INPUT_TOKENS;
        if is_scalar { vec![1] } else { vec![-1] }
    }
}

pub fn server_metadata() -> proto::ServerMetadataResponse {
    let extensions = ["model_configuration", "parameters", "generate"];
    proto::ServerMetadataResponse {
        name: PLATFORM.to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        extensions: extensions.map(String::from).into(),
    }
}

pub fn metadata(name: String) -> proto::ModelMetadataResponse {
    let describe = |tensor: Tensor| TensorMetadata {
        name: tensor.name.to_owned(),
        datatype: tensor.datatype().to_owned(),
        shape: tensor.shape(),
    };
    proto::ModelMetadataResponse {
        name,
        versions: vec![VERSION.to_owned()],
        platform: PLATFORM.to_owned(),
        inputs: INPUTS.map(describe).into(),
        outputs: OUTPUTS.map(describe).into(),
    }
}

pub fn config(name: String) -> proto::ModelConfig {
    let input = |tensor: Tensor| proto::ModelInput {
        name: tensor.name.to_owned(),
        data_type: tensor.kind.into(),
        dims: tensor.shape(),
        optional: tensor != TEXT_INPUT,
    };
    let output = |tensor: Tensor| proto::ModelOutput {
        name: tensor.name.to_owned(),
        data_type: tensor.kind.into(),
        dims: tensor.shape(),
    };
    proto::ModelConfig {
        name,
        platform: PLATFORM.to_owned(),
        input: INPUTS.map(input).into(),
        output: OUTPUTS.map(output).into(),
        model_transaction_policy: Some(proto::ModelTransactionPolicy { decoupled: true }),
    }
}
