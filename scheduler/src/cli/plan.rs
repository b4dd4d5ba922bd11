//! `plimsoll plan`: the plan that a worker would make on an otherwise empty GPU.

use anyhow::{Context, Error, Result, bail, ensure};
use clap::{Args, builder::BoolishValueParser};
use plimsoll_hub::Source;
use plimsoll_kernels::Capability;
use plimsoll_model::{ModelError, ResolvedModel, config::ModelSpec, headers::Headers};
use plimsoll_plan::{
    DeviceMemory, Processor, judge_choices,
    models::{ModelEntry, ModelOptions},
    options::PlanOptions,
    sharing::{HostClaim, host_shares},
};
use plimsoll_units::Bytes;

use super::{
    client,
    plan_answer::{Answer, Question},
    plan_together,
};

#[derive(Args)]
pub struct Plan {
    /// The same as --model
    #[arg(id = "positional", value_name = "MODEL")]
    positional: Vec<String>,

    /// The card's memory, such as 12GiB, or 12GiB+24GiB for a model that is split over two cards
    #[arg(
        long,
        env = "PLIMSOLL_VRAM",
        value_name = "SIZE",
        value_delimiter = '+',
        value_parser = card_size,
        required = true
    )]
    vram: Vec<Bytes>,

    /// The card's compute capability
    #[arg(
        long,
        env = "PLIMSOLL_CAPABILITY",
        value_name = "N.N",
        default_value_t = Capability::SIMULATED
    )]
    capability: Capability,

    /// Print JSON
    #[arg(long, env = "PLIMSOLL_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    options: PlanOptions,
}

/// No card is so small that a bare number under a million could be its bytes.
fn card_size(text: &str) -> Result<Bytes, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if (1.0..1024.0).contains(&number) => {
            Err(format!("give the unit too, as in {number}GiB"))
        }
        Ok(number) if (1024.0..1e6).contains(&number) => {
            Err(format!("give the unit too, as in {number}MiB"))
        }
        _ => text.parse(),
    }
}

impl Plan {
    pub async fn run(self) -> Result<()> {
        let models = self.model.clone().with_positional(self.positional.clone());
        let entries = models.entries().map_err(Error::msg)?;
        let text = if let [only] = &entries[..] {
            let answer = self.question(only).await?.answer()?;
            if self.json {
                serde_json::to_string_pretty(&answer.json())?
            } else {
                answer.text()
            }
        } else {
            let answers = self.answer_several(&entries).await?;
            let memory = self.memories()[0];
            if self.json {
                serde_json::to_string_pretty(&plan_together::json(&answers, memory))?
            } else {
                plan_together::text(&answers, memory)
            }
        };
        Ok(client::print(&(text + "\n"))?)
    }

    /// Each model is planned as if it had the card to itself, with its part of `--host-memory`.
    async fn answer_several(&self, entries: &[ModelEntry]) -> Result<Vec<Answer>> {
        ensure!(
            self.vram.len() == 1,
            "a worker that is split over cards serves one model"
        );
        let mut questions = Vec::new();
        let mut claims = Vec::new();
        for entry in entries {
            let question = self
                .question(entry)
                .await
                .with_context(|| entry.name.clone())?;
            claims.push(HostClaim {
                parameters: question.model.parameters(),
                asked: entry.own_host_memory(),
            });
            questions.push(question);
        }
        let shares = host_shares(&claims, self.memories()[0], true, &self.options);
        let mut answers = Vec::new();
        for (mut question, share) in questions.into_iter().zip(shares) {
            question.options.host_memory = question.options.host_memory.and(Some(share.own));
            answers.push(question.answer().with_context(|| question.name.clone())?);
        }
        Ok(answers)
    }

    async fn question(&self, entry: &ModelEntry) -> Result<Question> {
        let options = entry.options(&self.options).map_err(Error::msg)?;
        let processor = Processor::Card(self.capability);
        let mut source = Source::new(&entry.source, entry.revision.as_deref())?;
        let path = match source.fetch_config().await {
            Err(ModelError::NoChoice(mut choices)) => {
                judge_choices(&mut choices, processor, &self.memories(), &options);
                bail!("{choices}");
            }
            fetched => fetched?,
        };
        let spec = ModelSpec::read(&path)?;
        // A GPU holds weights in the planned type, so headers add only a check, an untied head, and
        // which modules a quantiser really packed.
        let stored = if Headers::are_in(&path) {
            ResolvedModel::new(&spec, &Headers::read(&path, &spec)?)?
        } else {
            ResolvedModel::from_config(spec)
        };
        let mut adapters = Vec::new();
        for lora in &entry.loras {
            adapters.push(plimsoll_hub::adapter(&lora.name, &lora.source).await?);
        }
        let adapted = stored.with_adapters(&adapters)?;
        Ok(Question {
            name: entry.name.clone(),
            model: options.apply_to(&adapted).map_err(Error::msg)?,
            options,
            processor,
            memories: self.memories(),
        })
    }

    fn memories(&self) -> Vec<DeviceMemory> {
        let limit = self.options.memory_limit.unwrap_or(Bytes(u64::MAX));
        let empty_card = |&vram| DeviceMemory::on_empty_card(limit.min(vram));
        self.vram.iter().map(empty_card).collect()
    }
}
