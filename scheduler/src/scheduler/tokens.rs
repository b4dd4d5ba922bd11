//! Turns text into tokens and back, for clients.

use plimsoll_proto::Failure;
use plimsoll_units::{Bytes, Tokens};

use super::Scheduler;
use crate::{
    access::Caller,
    in_flight::Charge,
    request::{Input, Lane, at_most},
};

/// These calls are not bound by the model's context, so this bounds them.
const MAX_TOKENIZED: Tokens = Tokens(1_000_000);

impl Scheduler {
    /// Returns an input's ids, and a charge that covers them and their encoding in a response.
    pub async fn tokenize(
        &self,
        caller: &Caller,
        model: &str,
        input: Input,
    ) -> Result<(Vec<u32>, Charge), Failure> {
        let model = self.fleet.model(model)?;
        let lane = Lane::for_text(input.size());
        let mut work = self.in_flight.for_progress(caller);
        let tokenize = move || {
            let check_length = |length| {
                if length > MAX_TOKENIZED {
                    let problem = format!("has over {MAX_TOKENIZED}; tokenize it in parts");
                    return Err(Failure::invalid(input.field(), problem));
                }
                Ok(())
            };
            let images = model.images(&input)?;
            let token_ids = model.tokenize(&input, &images, &mut work, check_length)?;
            check_length(Tokens(token_ids.len()))?;
            work.shrink_to(Bytes(8) * token_ids.len());
            Ok((token_ids, work))
        };
        self.threads.run(caller.tenant.id, lane, tokenize).await
    }

    /// Returns the text of some ids, and a charge that covers it and its encoding in a response.
    pub async fn detokenize(
        &self,
        caller: &Caller,
        model: &str,
        ids: Vec<i32>,
    ) -> Result<(String, Charge), Failure> {
        at_most("token_ids", ids.len(), MAX_TOKENIZED.0, "ids")?;
        let model = self.fleet.model(model)?;
        let lane = Lane::for_text(ids.len());
        let mut work = self.in_flight.for_progress(caller);
        let detokenize = move || {
            work.add(Bytes(8) * ids.len())?;
            let ids = model.known_ids("token_ids", &ids)?;
            // In JSON, a control character takes six bytes.
            work.add(Bytes(8) * model.spelled_bytes(&ids))?;
            Ok((model.spell(&ids), work))
        };
        self.threads.run(caller.tenant.id, lane, detokenize).await
    }
}
