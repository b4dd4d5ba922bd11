//! `plimsoll chat`

use std::{
    env,
    io::{self, IsTerminal},
    mem,
    path::PathBuf,
};

use anyhow::Result;
use clap::Args;
use plimsoll_proto::v1::{GenerateRequest, Message};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};

use super::client::{self, Client, Connection, RequestOptions};

const HELP: &str = "/image FILE adds an image to your next message, /clear starts again, Ctrl-C \
                    stops an answer, and Ctrl-D or /exit leaves.";

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    options: RequestOptions,

    #[command(flatten)]
    connection: Connection,
}

impl Chat {
    pub async fn run(self) -> Result<()> {
        converse(self.connection.open().await?, self.options).await
    }
}

pub async fn converse(mut client: Client, mut options: RequestOptions) -> Result<()> {
    let status = client::status(&mut client).await?;
    let model = match options.model_name.take() {
        Some(name) => name,
        None => client::only_generator(&status)?,
    };
    let title = if status.ready {
        &model
    } else {
        "The model is not ready yet"
    };
    eprintln!("{title}. {HELP}");
    options.model_name = Some(model);

    // A person who types sees the prompt even when the answers go to a file.
    let behavior = if io::stdin().is_terminal() {
        Behavior::PreferTerm
    } else {
        Behavior::Stdio
    };
    let mut editor = DefaultEditor::with_config(Config::builder().behavior(behavior).build())?;
    let mut conversation = options.request();
    let mut images = Vec::new();
    loop {
        let line = match editor.readline("> ") {
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => continue,
            line => line?,
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/clear" => {
                conversation = options.request();
                images.clear();
            }
            command if command.starts_with("/image ") => {
                match client::image(&path(&command["/image ".len()..])) {
                    Ok(image) => images.push(image),
                    Err(error) => eprintln!("error: {error:#}"),
                }
            }
            word if looks_like_command(word) => eprintln!("{HELP}"),
            question => {
                let question = Message {
                    parts: mem::take(&mut images),
                    ..client::message("user", question)
                };
                ask(&mut client, &mut conversation, question).await?
            }
        }
    }
}

fn looks_like_command(line: &str) -> bool {
    line.strip_prefix('/')
        .is_some_and(|name| name.chars().all(char::is_alphabetic))
}

/// Reads a path as it is typed, or as a terminal writes it for a file that is dropped on it.
fn path(typed: &str) -> PathBuf {
    let path = typed.trim().trim_matches(['\'', '"']).replace("\\ ", " ");
    match (path.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(path),
    }
}

/// Adds a question and its answer to the conversation. A question that fails is left out of it.
async fn ask(
    client: &mut Client,
    conversation: &mut GenerateRequest,
    question: Message,
) -> Result<()> {
    let mut request = conversation.clone();
    let mut answer = String::new();
    request.messages.push(question);
    let generation = client::generate(client, request.clone(), |text| {
        answer.push_str(text);
        client::print(text)
    });
    let outcome = tokio::select! {
        outcome = generation => outcome.map(Some),
        _ = tokio::signal::ctrl_c() => Ok(None),
    };
    if !answer.is_empty() {
        client::print("\n")?;
    }
    match outcome {
        Ok(finish) => {
            if let Some(finish) = &finish {
                client::summarise(finish);
            }
            request.messages.push(client::message("assistant", &answer));
            *conversation = request;
        }
        Err(error) if conversation.messages.len() > 1 => {
            eprintln!("error: {error}\nThe conversation so far is kept; /clear starts again.")
        }
        Err(error) => eprintln!("error: {error}"),
    }
    Ok(())
}
