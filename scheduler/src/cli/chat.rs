//! `plimsoll chat`

use anyhow::Result;
use clap::Args;
use plimsoll_proto::v1::{GenerateRequest, GetStatusRequest};
use rustyline::{DefaultEditor, error::ReadlineError};

use super::client::{self, Client, Connection, RequestOptions};

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    options: RequestOptions,

    #[command(flatten)]
    connection: Connection,
}

impl Chat {
    pub async fn run(self) -> Result<()> {
        let mut client = self.connection.open().await?;
        let status = client.get_status(GetStatusRequest {}).await.map_err(client::explain)?.into_inner();
        let model = if status.ready { &status.model } else { "The model is not ready yet" };
        eprintln!("{model}. /clear starts again, Ctrl-C stops an answer, Ctrl-D leaves.");

        let (mut editor, mut conversation) = (DefaultEditor::new()?, self.options.request());
        loop {
            let line = match editor.readline("> ") {
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                line => line?,
            };
            editor.add_history_entry(&line)?;
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/clear" => conversation = self.options.request(),
                question => ask(&mut client, &mut conversation, question).await?,
            }
        }
    }
}

/// Adds a question and its answer to the conversation. A question that fails is left out of it.
async fn ask(client: &mut Client, conversation: &mut GenerateRequest, question: &str) -> Result<()> {
    let (mut request, mut answer) = (conversation.clone(), String::new());
    request.messages.push(client::message("user", question));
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
            finish.inspect(client::summarise);
            request.messages.push(client::message("assistant", &answer));
            *conversation = request;
        }
        Err(error) => eprintln!("error: {error}"),
    }
    Ok(())
}
