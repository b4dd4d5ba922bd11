//! Triton's generate extension, in which a request's and a response's tensors are JSON fields.

use std::{borrow::Cow, iter, time::Duration};

use axum::response::{Response, sse::Event};
use futures::stream;
use plimsoll_proto::{
    Failure,
    kserve::{
        InferTensorContents, ModelInferRequest, ModelInferResponse,
        model_infer_request::InferInputTensor,
    },
};
use plimsoll_units::Bytes;
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::json;

use super::{
    response::{Reply, on_blocking_thread},
    tensors::{EXCLUDE_INPUT, INPUTS, LOGPROBS, SAMPLING, STREAM, Tensor, take_element},
};
use crate::api::{
    json::{Fields, Json},
    rest::reply,
};

/// Reads a request's id and inputs. A field may be in `parameters` or beside it, and one that names
/// no input is a sampling setting.
pub fn read(fields: &mut Fields, sends_events: bool) -> Result<ModelInferRequest, Failure> {
    let id = fields.or_default("id", Json::text)?;
    if let Some(parameters) = fields.get("parameters", Json::object)? {
        fields.absorb(parameters)?;
    }
    let mut inputs = Vec::new();
    for tensor in INPUTS {
        if let Some(contents) = fields.get(tensor.name, |json| contents(tensor, json))? {
            inputs.push(input(tensor, contents));
        }
    }

    let streams = inputs.contains(&flag(STREAM, true));
    if streams && !sends_events {
        let problem = "is true, but /generate gives one response; use /generate_stream";
        return Err(Failure::invalid(STREAM.name, problem));
    }
    // As in Triton, only a streamed output leaves the prompt out by default.
    if !inputs.iter().any(|input| input.name == EXCLUDE_INPUT.name) {
        inputs.push(flag(EXCLUDE_INPUT, streams));
    }
    if !inputs.iter().any(|input| input.name == SAMPLING.name) {
        let contents = InferTensorContents {
            bytes_contents: vec![fields.take_rest()?.into()],
            ..Default::default()
        };
        inputs.push(input(SAMPLING, contents));
    }
    Ok(ModelInferRequest {
        id,
        inputs,
        ..Default::default()
    })
}

/// Reads a tensor's one element, or a list of its elements.
fn contents(tensor: Tensor, json: &Json) -> Result<InferTensorContents, Failure> {
    let mut contents = InferTensorContents::default();
    let mut add = |element: &Json| -> Result<(), Failure> {
        if tensor.datatype() == "BOOL" {
            contents.bool_contents.push(element.flag()?);
        } else if tensor == SAMPLING {
            contents.bytes_contents.push(element.document()?.into());
        } else {
            contents.bytes_contents.push(element.text()?.into());
        }
        Ok(())
    };
    if json.is_list() {
        json.items()?.try_for_each(|element| add(&element))?;
    } else {
        add(json)?;
    }
    Ok(contents)
}

fn flag(tensor: Tensor, value: bool) -> InferInputTensor {
    let contents = InferTensorContents {
        bool_contents: vec![value],
        ..Default::default()
    };
    input(tensor, contents)
}

fn input(tensor: Tensor, contents: InferTensorContents) -> InferInputTensor {
    let num_elements = contents.bool_contents.len() + contents.bytes_contents.len();
    InferInputTensor {
        name: tensor.name.to_owned(),
        datatype: tensor.datatype().to_owned(),
        shape: vec![num_elements as i64],
        contents: Some(contents),
    }
}

pub async fn whole(reply: Reply, read_timeout: Duration) -> Result<Response, Failure> {
    let (response, mut charge) = reply.whole().await?;
    let body = Body(response);
    charge.add_when_free(body.max_bytes()).await?;
    let written = on_blocking_thread(move || serde_json::to_vec(&body)).await?;
    let bytes = written.map_err(|error| Failure::Internal(error.to_string()))?;
    charge.shrink_to(Bytes(1) * bytes.len());
    Ok(reply::json_bytes(bytes, charge, read_timeout))
}

/// Sends each response as a server-sent event. After a failure, the last event is an error.
pub fn events(reply: Reply) -> Response {
    let is_queued = !reply.chunks.has_started();
    let events = stream::unfold(Some(reply), async |reply| {
        let mut reply = reply?;
        match next_event(&mut reply).await {
            Ok(event) => Some((event?, Some(reply))),
            Err(failure) => {
                let error = json!({"error": failure.message()});
                Some((Event::default().data(error.to_string()), None))
            }
        }
    });
    reply::events(events, is_queued)
}

async fn next_event(reply: &mut Reply) -> Result<Option<Event>, Failure> {
    let Some(response) = reply.next().await? else {
        return Ok(None);
    };
    let body = Body(response);
    let event = if reply.options.stream {
        Event::default().json_data(body)
    } else {
        reply
            .chunks
            .charge()
            .add_when_free(body.max_bytes())
            .await?;
        on_blocking_thread(move || Event::default().json_data(body)).await?
    };
    let event = event.map_err(|error| Failure::Internal(error.to_string()))?;
    Ok(Some(event))
}

/// Serializes as an object with a field for each output. As in Triton, an output of one element is
/// that element, and any other is a list.
struct Body(ModelInferResponse);

#[derive(Serialize)]
#[serde(untagged)]
enum Element<'a> {
    Text(Cow<'a, str>),
    Count(u32),
    Float(f32),
}

impl Body {
    /// An upper bound on the outputs as JSON.
    fn max_bytes(&self) -> Bytes {
        let mut total = Bytes(0);
        for (output, raw) in self.0.outputs.iter().zip(&self.0.raw_output_contents) {
            // A control character takes six bytes. A text that is JSON already has none of those.
            let growth = if output.name == LOGPROBS.name { 2 } else { 6 };
            total = total + Bytes(growth) * raw.len();
        }
        total
    }
}

impl Serialize for Body {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let response = &self.0;
        let mut object = serializer.serialize_map(None)?;
        if !response.id.is_empty() {
            object.serialize_entry("id", &response.id)?;
        }
        object.serialize_entry("model_name", &response.model_name)?;
        object.serialize_entry("model_version", &response.model_version)?;
        for (output, raw) in response.outputs.iter().zip(&response.raw_output_contents) {
            match &elements(&output.datatype, raw)[..] {
                [only] => object.serialize_entry(&output.name, only)?,
                list => object.serialize_entry(&output.name, list)?,
            }
        }
        object.end()
    }
}

fn elements<'a>(datatype: &str, mut raw: &'a [u8]) -> Vec<Element<'a>> {
    let words = raw.as_chunks().0.iter().copied();
    match datatype {
        "UINT32" => words.map(u32::from_le_bytes).map(Element::Count).collect(),
        "FP32" => words.map(f32::from_le_bytes).map(Element::Float).collect(),
        _ => iter::from_fn(|| take_element(&mut raw))
            .map(|text| Element::Text(String::from_utf8_lossy(text)))
            .collect(),
    }
}
