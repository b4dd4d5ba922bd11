//! `plimsoll run`: a server of its own for one chat, or for one prompt.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use anyhow::{Error, Result};
use clap::{Args, FromArgMatches};
use plimsoll_plan::{
    device::WorkerDevices,
    models::{Lora, ModelOptions},
    options::EngineOptions,
};
use plimsoll_telemetry::LogOptions;
use tokio::{runtime::Handle, task};
use tokio_util::sync::CancellationToken;

use super::{
    chat,
    client::{Connection, RequestOptions},
    generate::{Prompt, print_answer},
};
use crate::{api, fleet::Supervisor, server::ServerOptions};

#[derive(Args)]
pub struct Run {
    /// A Hugging Face model id, a folder or a GGUF file
    #[arg(value_name = "MODEL")]
    source: String,

    #[command(flatten)]
    prompt: Prompt,

    /// auto, cpu, a card such as cuda:0, or cuda:0+cuda:1 to split the model
    #[arg(long, env = "PLIMSOLL_DEVICE", default_value = "auto")]
    device: WorkerDevices,

    /// The branch, tag or commit of a Hugging Face model [default: main]
    #[arg(long, env = "PLIMSOLL_REVISION")]
    revision: Option<String>,

    /// A PEFT adapter to answer with
    #[arg(long, env = "PLIMSOLL_LORA", value_name = "NAME=DIR_OR_ID")]
    lora: Option<Lora>,

    #[command(flatten)]
    options: RequestOptions,

    #[command(flatten)]
    engine: EngineOptions,
}

impl Run {
    pub async fn run(mut self, logs: LogOptions) -> Result<()> {
        let is_chat = !self.prompt.is_given() && io::stdin().is_terminal();
        self.options.model_name = self.lora.as_ref().map(|lora| lora.name.clone());
        // A prompt that cannot be read is refused before the model takes its time.
        let request = (!is_chat)
            .then(|| self.prompt.request(&self.options))
            .transpose()?;

        let model = ModelOptions {
            model: vec![self.source.clone()],
            revision: self.revision,
            lora: self.lora.into_iter().collect(),
            ..ModelOptions::default()
        };
        let models = model.entries().map_err(Error::msg)?;
        let mut supervisor =
            Supervisor::new(&[self.device], models, self.engine, logs, Duration::ZERO).await?;
        supervisor.keep_one_worker();
        let server = default_server()?;
        let scheduler = Arc::new(server.scheduler().await?);
        let port = server
            .bind("127.0.0.1:0", "the port for the chat", "h2")
            .await?;
        let connection = Connection::to(port.address)?;
        let shutdown = CancellationToken::new();
        tokio::spawn(api::grpc::serve(
            port,
            Arc::clone(&scheduler),
            server.max_request_size,
            shutdown.clone(),
        ));
        if io::stderr().is_terminal() {
            eprintln!("Loading {}", self.source);
        }

        let talk = async {
            scheduler.fleet.readiness().wait_for(|ready| *ready).await?;
            let client = connection.open().await?;
            let Some(request) = request else {
                // Reading a line blocks, and this thread must go on following the worker.
                let chat = move || Handle::current().block_on(chat::converse(client, self.options));
                return task::spawn_blocking(chat).await?;
            };
            print_answer(client, request).await
        };
        tokio::select! {
            outcome = supervisor.run(&scheduler.fleet, &shutdown) => outcome,
            outcome = talk => outcome,
        }
    }
}

/// The variables of a real server, such as its keys and its certificate, do not apply.
fn default_server() -> Result<ServerOptions> {
    let flags =
        ServerOptions::augment_args(clap::Command::new("server")).mut_args(|flag| flag.env(None));
    Ok(ServerOptions::from_arg_matches(
        &flags.try_get_matches_from(["server"])?,
    )?)
}
