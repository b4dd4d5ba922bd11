//! Reads Triton's requests.

use std::{borrow::Cow, collections::HashMap, iter};

use plimsoll_proto::{
    Failure,
    kserve::{
        InferParameter, ModelInferRequest, infer_parameter::ParameterChoice,
        model_infer_request::InferInputTensor,
    },
};
use plimsoll_units::Bytes;
use prost::Message;
use serde_json::{Map, Value};

use super::tensors::{
    CUMULATIVE_LOGPROB, EXCLUDE_INPUT, IMAGE, INPUTS, LOGPROBS, OUTPUTS, SAMPLING, STREAM,
    SWITCHES, TEXT_INPUT, TEXT_OUTPUT, Tensor, check_version, take_element,
};
use crate::{
    api::{
        json::{self, Json},
        rest::data_url,
        settings,
    },
    in_flight::Charge,
    request::{Chat, Input, Request, Settings, at_most, footprint::JsonShape},
};

/// Every response repeats its request's id.
pub const MAX_ID_BYTES: usize = 4096;
/// What an image takes in the lists of a request, beside its file.
const IMAGE_OVERHEAD: Bytes = Bytes(256);

/// How a request is to be answered.
#[derive(Default)]
pub struct Options {
    pub id: String,
    pub stream: bool,
    pub outputs: Vec<Tensor>,
    /// Whether the final response is to be one without tensors.
    pub empty_final: bool,
    /// The text to put before each choice's output. It is the prompt, or it is empty.
    pub prefix: String,
    /// Whether the output `logprobs` lists tokens. It is null unless the setting `logprobs` is given.
    pub lists_logprobs: bool,
    pub ignored: Vec<String>,
    /// The names of fields in Plimsoll's own service, each with its name in this request.
    names: Vec<(&'static str, String)>,
}

impl Options {
    pub fn renamed(&self, failure: Failure) -> Failure {
        settings::renamed(failure, &self.names)
    }
}

/// `charge` grows to cover the work. The call's own charge covers the copy of its prompt.
pub fn read(
    call: ModelInferRequest,
    on_a_stream: bool,
    charge: &mut Charge,
) -> Result<(Request, Options), Failure> {
    at_most("id", call.id.len(), MAX_ID_BYTES, "bytes")?;
    check_version(&call.model_version)?;
    let inputs = Inputs::read(&call, charge)?;
    let stream = inputs.flag(STREAM) == Some(true);
    if stream && !on_a_stream {
        return Err(Failure::invalid(
            STREAM.name,
            "is true, but ModelInfer gives one response; use ModelStreamInfer",
        ));
    }
    let prompt = inputs
        .text(TEXT_INPUT)?
        .ok_or_else(|| Failure::invalid(TEXT_INPUT.name, "is missing"))?;

    // Settings come in the tensor, or else as the request's parameters.
    charge.add(parameters_as_json(&call))?;
    let mut parameters: Map<_, _> = call
        .parameters
        .iter()
        .map(|(name, value)| (name.clone(), to_json(value)))
        .collect();
    let empty_final = parameters
        .remove("triton_enable_empty_final_response")
        .is_some_and(|value| value == true);
    let (settings_json, unread): (Cow<str>, _) = match inputs.text(SAMPLING)? {
        Some(text) if !text.trim().is_empty() => (text.into(), parameters),
        _ => (Value::Object(parameters).to_string().into(), Map::new()),
    };
    charge.add(JsonShape::of(settings_json.as_bytes()).while_reading())?;
    let ((mut settings, constraint), mut ignored) =
        json::read(SAMPLING.name, settings_json.as_bytes(), |fields| {
            fields.refuse(&[("echo", "false"), ("lora_name", r#""""#)])?;
            let settings = Settings {
                logprobs: fields.or_default("logprobs", alternatives)?,
                ..settings::settings(fields)?
            };
            Ok((settings, settings::constraint(fields)?))
        })?;
    let unread_json = Value::Object(unread).to_string();
    let ((), unread_names) = json::read("parameters", unread_json.as_bytes(), |_| Ok(()))?;
    ignored.extend(unread_names);

    let outputs = outputs(&call, &inputs)?;
    let lists_logprobs = outputs.contains(&LOGPROBS) && settings.logprobs.is_some();
    if outputs.contains(&CUMULATIVE_LOGPROB) {
        settings.logprobs.get_or_insert(0);
    }
    let includes_prompt = inputs.flag(EXCLUDE_INPUT) == Some(false);
    let prefix = if includes_prompt { prompt } else { "" };
    charge.add(Bytes(1) * prefix.len())?;
    // The scheduler's own echo would score the prompt and spell out each image's tokens, so it is
    // used only to allow an answer that is the prompt alone.
    settings.echo = includes_prompt && settings.max_tokens == Some(0);

    let (constraint_field, constraint) = constraint.unzip();
    let mut names = vec![
        ("prompt", TEXT_INPUT.name.to_owned()),
        ("messages", TEXT_INPUT.name.to_owned()),
    ];
    if let Some(field) = constraint_field {
        names.push(("constraint", field));
    }
    let input = if inputs.images.is_empty() {
        Input::Prompt(prompt.to_owned())
    } else {
        let files = image_files(&inputs.images, charge)?;
        Input::Chat(Chat::verbatim(prompt.to_owned(), files))
    };
    let options = Options {
        prefix: prefix.to_owned(),
        lists_logprobs,
        id: call.id,
        stream,
        outputs,
        empty_final,
        ignored,
        names,
    };
    let request = Request {
        model: call.model_name,
        inputs: vec![input],
        settings,
        constraint,
    };
    Ok((request, options))
}

/// Reads the number of alternatives to give beside each token's log-probability.
fn alternatives(json: &Json) -> Result<Option<i32>, Failure> {
    if json.is_among("false") {
        return Ok(None);
    }
    json.int().map(Some)
}

fn image_files(images: &[&[u8]], charge: &mut Charge) -> Result<Vec<bytes::Bytes>, Failure> {
    let mut files = Vec::new();
    for (index, image) in images.iter().enumerate() {
        let refuse = |problem: String| Failure::image(format!("{}[{index}]", IMAGE.name), problem);
        let text = str::from_utf8(image)
            .map_err(|_| refuse("is not text; encode the file in base64".to_owned()))?;
        // Decoding makes a copy of the letters, and then the file.
        charge.add(Bytes(2) * text.len())?;
        files.push(data_url::base64_or_url(text).map_err(refuse)?.into());
    }
    Ok(files)
}

fn outputs(call: &ModelInferRequest, inputs: &Inputs) -> Result<Vec<Tensor>, Failure> {
    let mut wanted = call
        .outputs
        .iter()
        .map(|output| known("outputs", &output.name, &OUTPUTS))
        .collect::<Result<Vec<_>, _>>()?;
    if wanted.is_empty() {
        wanted.push(TEXT_OUTPUT);
    }
    for (switch, output) in SWITCHES {
        if inputs.flag(switch) == Some(true) {
            wanted.push(output);
        }
    }
    Ok(OUTPUTS
        .into_iter()
        .filter(|output| wanted.contains(output))
        .collect())
}

fn known(field: &str, name: &str, tensors: &[Tensor]) -> Result<Tensor, Failure> {
    if let Some(tensor) = tensors.iter().find(|tensor| tensor.name == name) {
        return Ok(*tensor);
    }
    let names: Vec<_> = tensors.iter().map(|tensor| tensor.name).collect();
    let problem = format!(
        "the model has {}, and not {}",
        names.join(", "),
        Failure::quote(name)
    );
    Err(Failure::invalid(field, problem))
}

/// The memory of a request's parameters as JSON values and as text, in which a control character
/// takes six bytes.
fn parameters_as_json(call: &ModelInferRequest) -> Bytes {
    let size = |(name, value): (&String, &InferParameter)| {
        Bytes(384) + Bytes(8) * (name.len() + value.encoded_len())
    };
    call.parameters.iter().map(size).sum()
}

fn to_json(parameter: &InferParameter) -> Value {
    match &parameter.parameter_choice {
        Some(ParameterChoice::BoolParam(value)) => (*value).into(),
        Some(ParameterChoice::Int64Param(value)) => (*value).into(),
        Some(ParameterChoice::Uint64Param(value)) => (*value).into(),
        // As text, a NaN is refused by name instead of becoming null.
        Some(ParameterChoice::DoubleParam(value)) => value.to_string().into(),
        Some(ParameterChoice::StringParam(value)) => value.as_str().into(),
        None => Value::Null,
    }
}

struct Inputs<'a> {
    /// The one element of each input but `image`.
    elements: HashMap<&'static str, &'a [u8]>,
    images: Vec<&'a [u8]>,
}

impl<'a> Inputs<'a> {
    fn read(call: &'a ModelInferRequest, charge: &mut Charge) -> Result<Self, Failure> {
        let mut elements = HashMap::new();
        let mut images = None;
        for (index, input) in call.inputs.iter().enumerate() {
            let tensor = known("inputs", &input.name, &INPUTS)?;
            let refuse = |problem: String| Failure::invalid(tensor.name, problem);
            if input.datatype != tensor.datatype() {
                return Err(refuse(format!(
                    "must be {}, and not {}",
                    tensor.datatype(),
                    Failure::quote(&input.datatype)
                )));
            }
            let raw = call.raw_input_contents.get(index);
            let is_repeated = if tensor == IMAGE {
                images.replace(all_images(input, raw, charge)?).is_some()
            } else {
                let problem = "must have exactly one element; send one request for each prompt";
                let element = only_element(input, raw).ok_or_else(|| refuse(problem.to_owned()))?;
                elements.insert(tensor.name, element).is_some()
            };
            if is_repeated {
                return Err(refuse("is given twice".to_owned()));
            }
        }
        Ok(Self {
            elements,
            images: images.unwrap_or_default(),
        })
    }

    fn flag(&self, tensor: Tensor) -> Option<bool> {
        self.elements
            .get(tensor.name)
            .map(|element| *element != [0])
    }

    fn text(&self, tensor: Tensor) -> Result<Option<&'a str>, Failure> {
        let text = self
            .elements
            .get(tensor.name)
            .map(|element| str::from_utf8(element))
            .transpose();
        text.map_err(|error| Failure::invalid(tensor.name, format!("is not UTF-8: {error}")))
    }
}

/// The elements of the input `image`, from its raw bytes or else from its typed contents.
fn all_images<'a>(
    input: &'a InferInputTensor,
    raw: Option<&'a Vec<u8>>,
    charge: &mut Charge,
) -> Result<Vec<&'a [u8]>, Failure> {
    let mut unread = raw.map_or(&[][..], Vec::as_slice);
    let typed = input
        .contents
        .iter()
        .flat_map(|given| &given.bytes_contents);
    let mut images = Vec::new();
    for image in iter::from_fn(|| take_element(&mut unread)).chain(typed.map(Vec::as_slice)) {
        charge.add(IMAGE_OVERHEAD)?;
        images.push(image);
    }
    let expected = input.shape.iter().copied().fold(1, i64::saturating_mul);
    if !unread.is_empty() || expected != images.len() as i64 {
        let problem = format!("must have the {expected} whole element(s) that its shape gives");
        return Err(Failure::invalid(IMAGE.name, problem));
    }
    Ok(images)
}

/// An input's element, from its raw bytes or else from its typed contents. `None` unless it has
/// exactly one.
fn only_element<'a>(input: &'a InferInputTensor, raw: Option<&'a Vec<u8>>) -> Option<&'a [u8]> {
    let contents = input
        .contents
        .as_ref()
        .map(|given| (&given.bool_contents[..], &given.bytes_contents[..]));
    let element: &[u8] = match (input.datatype == "BOOL", raw, contents) {
        (true, Some(raw), _) if raw.len() == 1 => raw,
        (false, Some(raw), _) => {
            let (length, element) = raw.split_first_chunk()?;
            (u32::from_le_bytes(*length) as usize == element.len()).then_some(element)?
        }
        (true, None, Some(([true], _))) => &[1],
        (true, None, Some(([false], _))) => &[0],
        (false, None, Some((_, [element]))) => element,
        _ => return None,
    };
    input.shape.iter().all(|&size| size == 1).then_some(element)
}
