//! `plimsoll generate`

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::{fd::AsFd, unix::fs::FileTypeExt},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use clap::{Args, builder::BoolishValueParser};
use plimsoll_proto::v1::{GenerateRequest, Message};

use super::client::{self, Client, Connection, RequestOptions};

#[derive(Args)]
pub struct Generate {
    #[command(flatten)]
    prompt: Prompt,

    #[command(flatten)]
    options: RequestOptions,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
pub struct Prompt {
    /// The prompt. Piped text is added to it [default: standard input]
    #[arg(value_name = "PROMPT")]
    words: Vec<String>,

    /// Continue the prompt as it is, instead of sending it as a chat message
    #[arg(long, env = "PLIMSOLL_RAW", value_parser = BoolishValueParser::new())]
    raw: bool,

    /// An image to show before the prompt; may be given several times
    #[arg(long, short = 'i', env = "PLIMSOLL_IMAGE", value_name = "FILE")]
    image: Vec<PathBuf>,
}

impl Generate {
    pub async fn run(self) -> Result<()> {
        let mut request = self.prompt.request(&self.options)?;
        let mut client = self.connection.open().await?;
        if request.model.is_empty() {
            request.model = client::only_generator(&client::status(&mut client).await?)?;
        }
        print_answer(client, request).await
    }
}

impl Prompt {
    /// Whether the command line says anything of a prompt.
    pub fn is_given(&self) -> bool {
        !self.words.is_empty() || self.raw || !self.image.is_empty()
    }

    pub fn request(&self, options: &RequestOptions) -> Result<GenerateRequest> {
        let images = self.image.iter().map(|path| client::image(path));
        let parts = images.collect::<Result<Vec<_>>>()?;
        let text = self.text()?;
        let mut request = options.request();
        if !self.raw {
            request.messages.push(Message {
                parts,
                ..client::message("user", &text)
            });
        } else if request.messages.is_empty() && parts.is_empty() {
            request.prompt = Some(text);
        } else {
            bail!("--system and --image are parts of a chat, so they cannot go with --raw");
        }
        Ok(request)
    }

    fn text(&self) -> Result<String> {
        let read = || io::read_to_string(io::stdin()).context("cannot read the prompt");
        let words = self.words.join(" ");
        if words.is_empty() && io::stdin().is_terminal() {
            bail!("give a prompt, as in: plimsoll generate \"Hello\"");
        }
        if words.is_empty() || words == "-" {
            return read();
        }
        let piped = if has_piped_input() {
            read()?
        } else {
            String::new()
        };
        if piped.is_empty() {
            return Ok(words);
        }
        Ok(format!("{words}\n\n{piped}"))
    }
}

/// Whether standard input is a pipe or a file. A terminal or a socket might never end.
fn has_piped_input() -> bool {
    let input = io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let metadata = input.and_then(|input| input.metadata());
    metadata.is_ok_and(|metadata| metadata.is_file() || metadata.file_type().is_fifo())
}

pub async fn print_answer(mut client: Client, request: GenerateRequest) -> Result<()> {
    let mut line_is_open = false;
    let outcome = client::generate(&mut client, request, |text| {
        if !text.is_empty() {
            line_is_open = !text.ends_with('\n');
        }
        client::print(text)
    })
    .await;
    if line_is_open {
        client::print("\n")?;
    }
    client::summarise(&outcome?);
    Ok(())
}
