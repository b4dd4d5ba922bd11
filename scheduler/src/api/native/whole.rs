//! Joins the events of a generation into one response.

use futures::TryStreamExt;
use plimsoll_proto::{
    Failure,
    v1::{self as proto, generate_response},
};
use plimsoll_units::Bytes;
use prost::Message;

use super::response;
use crate::{answer::add_call, scheduler::Generation};

/// In memory and then on the wire, an event takes at most this many times its encoded length.
const FOOTPRINT: Bytes = Bytes(12);

pub async fn gather(generation: &mut Generation) -> Result<proto::GenerateWholeResponse, Failure> {
    let mut whole = proto::GenerateWholeResponse {
        choices: vec![proto::WholeChoice::default(); generation.choices],
        ..Default::default()
    };
    while let Some(event) = generation.events.try_next().await? {
        let response = response::event(event, &generation.request);
        let bytes = FOOTPRINT * response.encoded_len();
        generation.answer_charge.add(bytes)?;
        match response.event {
            Some(generate_response::Event::Start(start)) => whole.start = Some(start),
            Some(generate_response::Event::Echo(next)) => {
                let echo = whole.echo.get_or_insert_default();
                echo.text += &next.text;
                echo.token_ids.extend(next.token_ids);
                echo.logprobs.extend(next.logprobs);
            }
            Some(generate_response::Event::Delta(next)) => {
                let choice = &mut whole.choices[next.choice as usize];
                join(choice.output.get_or_insert_default(), next);
            }
            Some(generate_response::Event::Finish(finish)) => {
                let choice = &mut whole.choices[finish.choice as usize];
                choice.finish = Some(finish);
            }
            None => {}
        }
    }
    Ok(whole)
}

fn join(output: &mut proto::Delta, next: proto::Delta) {
    output.choice = next.choice;
    output.reasoning_content += &next.reasoning_content;
    output.text += &next.text;
    output.token_ids.extend(next.token_ids);
    output.logprobs.extend(next.logprobs);
    for piece in next.tool_calls {
        add_call(&mut output.tool_calls, piece);
    }
}
