//! What the client commands share: the connection, the sampling flags and reading a stream.

use std::{
    fs,
    io::{self, IsTerminal, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use plimsoll_images::{Header, is_url};
use plimsoll_net::{Authorize, Secret};
use plimsoll_proto::Failure;
use plimsoll_proto::v1::{
    Finish, GenerateRequest, GetStatusRequest, GetStatusResponse, Message, Part,
    generate_response::Event, inference_client::InferenceClient, part::Kind,
};
use tonic::{Code, Status, service::interceptor::InterceptedService, transport::Channel};
use tonic_types::StatusExt;

use crate::{
    fleet::{Address, client_tls},
    server::DEFAULT_GRPC_ADDR,
};

/// A server that ignores a ping for this long is taken to be gone.
const PING_TIMEOUT: Duration = Duration::from_secs(10);

pub type Client = InferenceClient<InterceptedService<Channel, Authorize>>;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server's gRPC address, after https:// if it has TLS
    #[arg(
        long,
        visible_alias = "addr",
        env = "PLIMSOLL_GRPC_ADDR",
        value_name = "ADDR",
        default_value = DEFAULT_GRPC_ADDR
    )]
    grpc_addr: Address,

    /// The key to send. Set the variable: other users can see a flag
    #[arg(
        long,
        env = "PLIMSOLL_API_KEY",
        value_name = "KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,

    /// Use TLS, and trust the authorities in this PEM file in place of the system's
    #[arg(long, env = "PLIMSOLL_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Connection {
    /// A connection with no key and no TLS.
    pub fn to(address: SocketAddr) -> Result<Self> {
        Ok(Self {
            grpc_addr: address.to_string().parse().map_err(anyhow::Error::msg)?,
            api_key: None,
            tls_ca: None,
        })
    }

    pub fn key(&self) -> Result<Option<Secret>> {
        Secret::from_flag("--api-key", self.api_key.as_deref())
    }

    pub async fn open(&self) -> Result<Client> {
        let address = &self.grpc_addr;
        let key = self.key()?;
        let tls = if address.asks_for_tls || self.tls_ca.is_some() {
            Some(client_tls(self.tls_ca.as_deref(), None)?)
        } else {
            None
        };
        let endpoint = address
            .endpoint(address, tls)?
            .http2_keep_alive_interval(PING_TIMEOUT)
            .keep_alive_timeout(PING_TIMEOUT);
        let channel = endpoint.connect().await;
        let channel = channel.map_err(|error| explain_connect_error(address, error.into()))?;
        Ok(InferenceClient::with_interceptor(
            channel,
            Authorize::new(key.as_ref()),
        ))
    }
}

fn explain_connect_error(address: &Address, error: anyhow::Error) -> anyhow::Error {
    let cause = error.root_cause().to_string();
    if cause.contains("certificate") {
        return anyhow!("the server at {address} is not trusted ({cause}); see --tls-ca");
    }
    anyhow!("no server at {address} ({cause}); start one with `plimsoll serve`, or set --grpc-addr")
}

/// Turns a failed call into an error with a hint at the way out.
pub fn explain(status: Status) -> anyhow::Error {
    let reason = status.get_details_error_info().map(|info| info.reason);
    if reason.as_deref() == Some(Failure::NoChatTemplate.reason()) {
        return anyhow!(
            "this model has no chat template, so it can only continue a text; give \
             `plimsoll generate` or `plimsoll run` the flag --raw"
        );
    }
    // Our HTTP port answers with a status of HTTP, and an HTTP/1 server with no frame of HTTP/2.
    let details = format!("{status:?}");
    let signs_of_http = ["receiving response with status: 404", "FRAME_SIZE_ERROR"];
    if reason.is_none() && signs_of_http.iter().any(|sign| details.contains(sign)) {
        return anyhow!(
            "what answers there does not speak plain gRPC; give --grpc-addr the gRPC port, which \
             is {DEFAULT_GRPC_ADDR} by default, and not the HTTP port. If it has TLS, put https:// \
             before its address"
        );
    }
    let hint = match status.code() {
        Code::Unauthenticated => "; this command takes it from PLIMSOLL_API_KEY",
        _ if reason.is_some() => "",
        Code::Unimplemented => "; --grpc-addr must be a scheduler's gRPC port",
        Code::OutOfRange => "; the server's --max-request-size sets that limit",
        Code::Unavailable | Code::Unknown => {
            "; is the server still running? If it has TLS, put https:// before its address"
        }
        _ => "",
    };
    anyhow!("{} ({:?}){hint}", status.message(), status.code())
}

pub async fn status(client: &mut Client) -> Result<GetStatusResponse> {
    let status = client.get_status(GetStatusRequest {}).await;
    Ok(status.map_err(explain)?.into_inner())
}

/// The name of the server's one base model that generates. If it has none, the name is empty, and a
/// request will be told why.
pub fn only_generator(status: &GetStatusResponse) -> Result<String> {
    let pools = |capability: &String| ["embeddings", "rerank"].contains(&capability.as_str());
    let models = status.models.iter();
    let generators: Vec<_> = models
        .filter(|model| model.problem.is_empty() && !model.capabilities.iter().any(pools))
        .collect();
    let mut bases = generators.iter().filter(|model| model.parent.is_empty());
    match (bases.next(), bases.next()) {
        (None, _) => Ok(String::new()),
        (Some(only), None) => Ok(only.name.clone()),
        (Some(_), Some(_)) => {
            let flags: Vec<_> = generators
                .iter()
                .map(|model| format!("--model {}", model.name))
                .collect();
            bail!(
                "the server has several models; choose one with {}",
                flags.join(", or ")
            )
        }
    }
}

#[derive(Args)]
pub struct RequestOptions {
    /// The model to ask, if the server has several
    #[arg(
        long,
        visible_alias = "model",
        env = "PLIMSOLL_MODEL_NAME",
        value_name = "NAME"
    )]
    pub model_name: Option<String>,

    /// A system message to put first
    #[arg(long, env = "PLIMSOLL_SYSTEM", value_name = "TEXT")]
    system: Option<String>,

    /// The most tokens to generate
    #[arg(long, short = 'n', env = "PLIMSOLL_MAX_TOKENS", value_name = "N")]
    max_tokens: Option<i32>,

    /// 0 always takes the likeliest token [default: the model's]
    #[arg(
        long,
        short = 't',
        env = "PLIMSOLL_TEMPERATURE",
        value_name = "T",
        allow_negative_numbers = true
    )]
    temperature: Option<f32>,

    /// Sample among this many likeliest tokens
    #[arg(
        long,
        env = "PLIMSOLL_TOP_K",
        value_name = "K",
        allow_negative_numbers = true
    )]
    top_k: Option<i32>,

    /// Sample among the likeliest tokens that together have this probability
    #[arg(long, env = "PLIMSOLL_TOP_P", value_name = "P")]
    top_p: Option<f32>,

    /// Repeat an earlier answer
    #[arg(long, env = "PLIMSOLL_SEED", value_name = "N")]
    seed: Option<u64>,

    /// End before this text; may be given several times
    #[arg(long, env = "PLIMSOLL_STOP", value_name = "TEXT")]
    stop: Vec<String>,
}

impl RequestOptions {
    /// A request with these settings, and the system message if there is one.
    pub fn request(&self) -> GenerateRequest {
        let messages = self.system.iter().map(|text| message("system", text));
        GenerateRequest {
            model: self.model_name.clone().unwrap_or_default(),
            messages: messages.collect(),
            max_tokens: self.max_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            seed: self.seed,
            stop: self.stop.clone(),
            ..Default::default()
        }
    }
}

/// Reads an image file into a part of a message.
pub fn image(path: &Path) -> Result<Part> {
    let name = path.display();
    ensure!(
        !is_url(path.as_os_str().as_encoded_bytes()),
        "{name} is a URL, and Plimsoll fetches none; download it first"
    );
    let file = fs::read(path).with_context(|| format!("cannot read {name}"))?;
    Header::read(&file).map_err(|problem| anyhow!("{name} {problem}"))?;
    Ok(Part {
        kind: Some(Kind::Image(file.into())),
    })
}

pub fn message(role: &str, content: &str) -> Message {
    Message {
        role: role.to_owned(),
        content: content.to_owned(),
        ..Default::default()
    }
}

/// Runs a generation, handing over each piece of text as it comes.
pub async fn generate(
    client: &mut Client,
    request: GenerateRequest,
    mut take: impl FnMut(&str) -> io::Result<()>,
) -> Result<Finish> {
    let mut events = client
        .generate(request)
        .await
        .map_err(explain)?
        .into_inner();
    while let Some(response) = events.message().await.map_err(explain)? {
        match response.event {
            Some(Event::Delta(delta)) => {
                show_thought(&delta.reasoning_content)?;
                take(&delta.text)?;
            }
            Some(Event::Finish(finish)) => return Ok(finish),
            Some(Event::Start(_) | Event::Echo(_)) | None => {}
        }
    }
    bail!("the server ended the stream early")
}

/// Someone at a terminal sees the model think, in dim letters. A pipe gets only the answer.
fn show_thought(piece: &str) -> io::Result<()> {
    let mut output = io::stderr().lock();
    if piece.is_empty() || !output.is_terminal() {
        return Ok(());
    }
    let shown = piece.replace(|letter: char| letter.is_control() && letter != '\n', "");
    write!(output, "\x1b[2m{shown}\x1b[0m")
}

/// Prints a model's text at once. A terminal gets no control characters that it would obey.
pub fn print(text: &str) -> io::Result<()> {
    let mut output = io::stdout().lock();
    if output.is_terminal() {
        let is_control = |c: char| c.is_control() && c != '\n' && c != '\t';
        output.write_all(text.replace(is_control, "").as_bytes())?;
    } else {
        output.write_all(text.as_bytes())?;
    }
    output.flush()
}

/// Prints one line about a finished generation, if a person is at the terminal.
pub fn summarise(finish: &Finish) {
    if !io::stderr().is_terminal() {
        return;
    }
    let usage = finish.usage.unwrap_or_default();
    let prompt = usage.prompt_tokens;
    let output = usage.completion_tokens;
    let timings = finish.timings.unwrap_or_default();
    let first = Duration::try_from(timings.first_token.unwrap_or_default()).unwrap_or_default();
    let total = Duration::try_from(timings.total.unwrap_or_default()).unwrap_or_default();
    let cached = if usage.cached_tokens > 0 {
        format!(" ({} cached)", usage.cached_tokens)
    } else {
        String::new()
    };
    let mut line = format!(
        "{prompt} tokens in{cached}, {output} out; first after {:.2} s",
        first.as_secs_f64()
    );
    if output > 1 {
        let rate = f64::from(output - 1) / total.saturating_sub(first).as_secs_f64();
        line += &format!(", then {rate:.1} a second");
    }
    if finish.reason() == plimsoll_proto::v1::FinishReason::Length {
        line += "; cut off at the length limit";
    }
    eprintln!("[{line}]");
}
