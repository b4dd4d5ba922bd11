//! `plimsoll bench`: greedy streams of random prompts, all started at once.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Args, builder::BoolishValueParser, value_parser};
use futures::future::try_join_all;
use plimsoll_proto::v1::{GenerateRequest, TokenizeRequest};
use rand::seq::IndexedRandom;
use serde::Serialize;

use super::client::{self, Client, Connection};

/// Prompts are shuffles of this text's tokens, which are valid ids for any model.
const WORDS: &str =
    "A ship may be loaded until the water reaches the line painted on her hull, and no further.";

#[derive(Args)]
pub struct Bench {
    /// The numbers of streams to compare
    #[arg(
        long,
        env = "PLIMSOLL_STREAMS",
        value_name = "N,...",
        value_delimiter = ',',
        default_value = "1,16"
    )]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    streams: Vec<u16>,

    /// The tokens in each prompt
    #[arg(long, env = "PLIMSOLL_PROMPT_TOKENS", value_name = "N", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 24))]
    prompt_tokens: u32,

    /// The tokens that each stream generates
    #[arg(long, env = "PLIMSOLL_OUTPUT_TOKENS", value_name = "N", default_value_t = 64)]
    #[arg(value_parser = value_parser!(i32).range(1..))]
    output_tokens: i32,

    /// How often to measure each; the runs are interleaved and the medians shown
    #[arg(long, env = "PLIMSOLL_RUNS", value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    runs: u16,

    /// The model to ask, if the server has several
    #[arg(
        long,
        visible_alias = "model",
        env = "PLIMSOLL_MODEL_NAME",
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    model_name: String,

    /// Print one JSON line for each number of streams
    #[arg(long, env = "PLIMSOLL_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Serialize)]
struct Measurement {
    streams: u16,
    /// Output tokens over the time from the first request to the last token, prompts included.
    output_tokens_per_second: f64,
    first_token_seconds: f64,
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        let mut client = self.connection.open().await?;
        let words = TokenizeRequest {
            model: self.model_name.clone(),
            prompt: Some(WORDS.to_owned()),
            ..Default::default()
        };
        let ids = client.tokenize(words).await.map_err(client::explain)?.into_inner().token_ids;
        // The first request pays for cold caches.
        self.measure(&client, &ids, 1).await?;

        let mut runs = vec![Vec::new(); self.streams.len()];
        for _ in 0..self.runs {
            for (&streams, runs) in self.streams.iter().zip(&mut runs) {
                runs.push(self.measure(&client, &ids, streams).await?);
            }
        }
        let medians = self.streams.iter().zip(runs).map(|(&streams, runs)| Measurement {
            streams,
            output_tokens_per_second: median(runs.iter().map(|run| run.output_tokens_per_second)),
            first_token_seconds: median(runs.iter().map(|run| run.first_token_seconds)),
        });
        self.report(&medians.collect::<Vec<_>>())
    }

    async fn measure(&self, client: &Client, ids: &[i32], streams: u16) -> Result<Measurement> {
        let stream = async |_| {
            let token_ids =
                (0..self.prompt_tokens).map(|_| ids.choose(&mut rand::rng()).copied()).collect::<Option<_>>();
            let request = GenerateRequest {
                model: self.model_name.clone(),
                token_ids: token_ids.context("the model's tokenizer gave no tokens")?,
                max_tokens: Some(self.output_tokens),
                temperature: Some(0.0),
                ignore_eos: true,
                ..Default::default()
            };
            let finish = client::generate(&mut client.clone(), request, |_| Ok(())).await?;
            let generated = finish.usage.unwrap_or_default().completion_tokens;
            ensure!(
                generated == self.output_tokens as u32,
                "the server's context has room for only {generated} output tokens"
            );
            Ok(finish)
        };
        let started = Instant::now();
        let finishes = try_join_all((0..streams).map(stream)).await?;
        let tokens: f64 =
            finishes.iter().map(|finish| f64::from(finish.usage.unwrap_or_default().completion_tokens)).sum();
        Ok(Measurement {
            streams,
            output_tokens_per_second: tokens / started.elapsed().as_secs_f64(),
            first_token_seconds: median(finishes.iter().map(|finish| client::times(finish).0.as_secs_f64())),
        })
    }

    fn report(&self, medians: &[Measurement]) -> Result<()> {
        if !self.json {
            let Self { prompt_tokens, output_tokens, runs, .. } = self;
            client::print(&format!(
                "{prompt_tokens} tokens in and {output_tokens} out for each stream; medians of {runs} runs\n"
            ))?;
            client::print("streams  output tokens/s  ratio  first token\n")?;
        }
        for row in medians {
            let Measurement { streams, output_tokens_per_second: speed, first_token_seconds: first } = row;
            let ratio = speed / medians[0].output_tokens_per_second;
            let line = if self.json {
                serde_json::to_string(row)?
            } else {
                format!("{streams:>7}  {speed:>15.1}  {ratio:>5.2}  {first:>9.2} s")
            };
            client::print(&(line + "\n"))?;
        }
        Ok(())
    }
}

/// `values` must not be empty.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
