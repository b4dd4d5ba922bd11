//! The `plimsoll` command line.

mod bench;
mod cache;
mod chat;
mod client;
mod doctor;
mod generate;
mod placements;
mod plan;
mod plan_answer;
mod plan_together;
mod run;
mod status;

use std::io;

use anyhow::{Error, Result};
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use plimsoll_plan::{device::WorkerDevices, models::ModelOptions, options::EngineOptions};
use plimsoll_telemetry::LogOptions;

use crate::{
    fleet::{self, Address, DialOptions, Dialer, Supervisor},
    request::{TRY_GRAMMAR_COMMAND, try_grammar},
    server::{self, ServerOptions},
};

/// A text-generation server that does not run out of GPU memory
#[derive(Parser)]
#[command(name = "plimsoll", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logs: LogOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Chat with a model, or have it answer one prompt, with no server running
    Run(run::Run),
    /// Serve models: a scheduler, and one worker for each device
    Serve {
        /// The same as --model
        #[arg(id = "positional", value_name = "MODEL")]
        positional: Vec<String>,
        /// auto, cpu, cards such as cuda:0,cuda:1, or simulated cards such as sim:4GiB,sim:4GiB@7.5.
        /// Each gets a worker, and cuda:0+cuda:1 is one worker that splits the model
        #[arg(
            long,
            env = "PLIMSOLL_DEVICE",
            value_delimiter = ',',
            default_value = "auto"
        )]
        device: Vec<WorkerDevices>,
        #[command(flatten)]
        model: ModelOptions,
        #[command(flatten)]
        engine: EngineOptions,
        #[command(flatten)]
        server: ServerOptions,
    },
    /// Run a scheduler alone, for workers that were started separately
    Scheduler {
        /// The workers' addresses. A DNS name stands for all its records, as they change
        #[arg(
            long,
            env = "PLIMSOLL_WORKERS",
            value_name = "HOST:PORT,...",
            value_delimiter = ','
        )]
        #[arg(required = true)]
        workers: Vec<Address>,
        #[command(flatten)]
        dial: DialOptions,
        #[command(flatten)]
        server: ServerOptions,
    },
    /// Say whether a model fits a card, without the card or the weights
    Plan(plan::Plan),
    /// Download models or adapters into the Hugging Face cache
    Pull(cache::Pull),
    /// List the models in the Hugging Face cache
    #[command(visible_alias = "ls")]
    List(cache::List),
    /// Remove models from the Hugging Face cache, after asking
    Rm(cache::Remove),
    /// Stream the answer to one prompt
    Generate(generate::Generate),
    /// Talk with the model
    Chat(chat::Chat),
    /// Show the queue and each worker's memory
    Status(status::Status),
    /// Measure a server, or several side by side
    Bench(bench::Bench),
    /// Check a card: its driver, kernels and memory. It prints a report to paste into a bug
    Doctor(doctor::Doctor),
    /// Print a script that completes these commands in a shell
    Completions { shell: Shell },
    #[command(name = TRY_GRAMMAR_COMMAND, hide = true)]
    TryGrammar,
}

impl Cli {
    pub fn logs(&self) -> LogOptions {
        LogOptions {
            is_quiet: matches!(self.command, Command::Run(_)),
            ..self.logs
        }
    }

    pub fn run(self) -> Result<()> {
        // The limit on this command's memory has no room for a runtime's threads.
        if matches!(self.command, Command::TryGrammar) {
            return try_grammar();
        }
        let runtime = tokio::runtime::Runtime::new()?;
        let logs = self.logs();
        let outcome = runtime.block_on(self.command.run(logs));
        // A tokenizer thread may still be busy, and nobody waits for its result.
        runtime.shutdown_background();
        match outcome {
            // The reader of our output, such as `head`, has had enough.
            Err(error) if is_broken_pipe(&error) => Ok(()),
            outcome => outcome,
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let io_error = error.downcast_ref::<io::Error>();
    io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

impl Command {
    async fn run(self, logs: LogOptions) -> Result<()> {
        match self {
            Self::Run(command) => command.run(logs).await,
            Self::Serve {
                positional,
                device,
                model,
                engine,
                server,
            } => {
                let models = model
                    .with_positional(positional)
                    .entries()
                    .map_err(Error::msg)?;
                let supervisor =
                    Supervisor::new(&device, models, engine, logs, server.drain_timeout).await?;
                server::run(server, async |fleet, shutdown| {
                    supervisor.run(fleet, shutdown).await
                })
                .await
            }
            Self::Scheduler {
                workers,
                dial,
                server,
            } => {
                let dialer = Dialer::new(dial, &workers)?;
                server::run(server, async |fleet, shutdown| {
                    shutdown
                        .run_until_cancelled(fleet::discover(fleet, workers, dialer))
                        .await;
                    Ok(())
                })
                .await
            }
            Self::Plan(command) => command.run().await,
            Self::Pull(command) => command.run().await,
            Self::List(command) => command.run(),
            Self::Rm(command) => command.run(),
            Self::Generate(command) => command.run().await,
            Self::Chat(command) => command.run().await,
            Self::Status(command) => command.run().await,
            Self::Bench(command) => command.run().await,
            Self::Doctor(command) => command.run(logs).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "plimsoll", &mut script);
                Ok(client::print(str::from_utf8(&script)?)?)
            }
            Self::TryGrammar => try_grammar(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_has_a_variable_named_after_it() {
        Cli::command().debug_assert();
        for argument in Cli::command()
            .get_subcommands()
            .flat_map(clap::Command::get_arguments)
        {
            let expected = argument
                .get_long()
                .map(|flag| format!("PLIMSOLL_{}", flag.to_uppercase().replace('-', "_")));
            assert_eq!(
                argument.get_env().and_then(|name| name.to_str()),
                expected.as_deref()
            );
            // Kubernetes sets such variables for a Service whose name begins with plimsoll. --port
            // knows their values from its own.
            if let Some(name) = expected.filter(|name| name != "PLIMSOLL_PORT") {
                assert!(!name.contains("_PORT"), "{name}");
                assert!(!name.ends_with("_SERVICE_HOST"), "{name}");
            }
        }
    }
}
