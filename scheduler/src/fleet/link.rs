//! Calling a ready worker.

use std::{sync::Arc, time::Duration};

use plimsoll_proto::{
    Failure,
    worker::v1::{self as proto, generate_response::Event, worker_client::WorkerClient},
};
use tokio_util::sync::CancellationToken;
use tonic::{
    Status, Streaming,
    transport::{Channel, Endpoint},
};

use crate::{admission::Capacity, request::Model};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A peer that ignores a ping for this long is taken to be gone.
const PING: Duration = Duration::from_secs(10);

/// Reads `HOST:PORT`, with or without `http://`.
pub fn endpoint(address: &str) -> Result<Endpoint, String> {
    let address = address.trim().trim_start_matches("http://").trim_end_matches('/');
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok();
    let endpoint =
        endpoint.filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/");
    let endpoint =
        endpoint.ok_or_else(|| format!("{address:?} is not an address; write one like 127.0.0.1:50051"))?;
    Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).http2_keep_alive_interval(PING).keep_alive_timeout(PING))
}

#[derive(Clone)]
pub struct Link {
    pub capacity: Capacity,
    pub(super) model: Arc<Model>,
    pub(super) client: WorkerClient<Channel>,
    /// Cancelled when the worker leaves the fleet.
    pub(super) lost: CancellationToken,
}

impl Link {
    /// `None` if the worker declines.
    pub async fn generate(mut self, request: proto::GenerateRequest) -> Result<Option<TokenStream>, Failure> {
        let events = unless_lost(&self.lost, self.client.generate(request)).await?.into_inner();
        let mut stream = TokenStream { events, lost: self.lost };
        match stream.next_event().await? {
            Event::Accepted(_) => Ok(Some(stream)),
            Event::Declined(_) => Ok(None),
            Event::Token(_) | Event::Scored(_) => {
                Err(Failure::Internal("the worker sent a token before accepting".to_owned()))
            }
        }
    }
}

pub enum Progress {
    /// A token of the prompt.
    Scored(proto::Token),
    Generated(proto::Token),
}

/// A sequence on a worker. Dropping it cancels the sequence.
pub struct TokenStream {
    events: Streaming<proto::GenerateResponse>,
    lost: CancellationToken,
}

impl TokenStream {
    /// `None` if the worker hands the sequence back.
    pub async fn next(&mut self) -> Result<Option<Progress>, Failure> {
        match self.next_event().await? {
            Event::Scored(token) => Ok(Some(Progress::Scored(token))),
            Event::Token(token) => Ok(Some(Progress::Generated(token))),
            Event::Declined(_) => Ok(None),
            Event::Accepted(_) => Err(Failure::Internal("the worker answered twice".to_owned())),
        }
    }

    async fn next_event(&mut self) -> Result<Event, Failure> {
        loop {
            let message = unless_lost(&self.lost, self.events.message()).await?;
            // An event from a newer protocol arrives empty.
            if let Some(event) =
                message.ok_or_else(|| Failure::WorkerLost("it ended the stream early".to_owned()))?.event
            {
                return Ok(event);
            }
        }
    }
}

async fn unless_lost<T>(
    lost: &CancellationToken,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Failure> {
    let answer = lost.run_until_cancelled(call).await;
    answer
        .ok_or_else(|| Failure::WorkerLost("it stopped answering, or the server is stopping".to_owned()))?
        .map_err(|status| Failure::from_worker(&status))
}
