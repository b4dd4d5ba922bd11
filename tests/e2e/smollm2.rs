//! A real model from the hub, against what `transformers` recorded.

use futures::future::join_all;
use plimsoll_proto::v1::{GenerateRequest, Message, TokenizeRequest};
use plimsoll_tests::Server;
use serde::Deserialize;

#[derive(Deserialize)]
struct Reference {
    model: String,
    revision: String,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: Option<String>,
    #[serde(default)]
    messages: Vec<Turn>,
    prompt_ids: Vec<i32>,
    output_ids: Vec<i32>,
    text: String,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: String,
}

#[tokio::test]
async fn greedy_tokens_in_f32_are_those_of_transformers() {
    let Reference { model, revision, cases } =
        serde_json::from_str(include_str!("../references/smollm2.json")).unwrap();
    assert!(cases.len() >= 10 && cases.iter().any(|case| case.prompt_ids.len() > 2000));
    let server = Server::serve(&model, &format!("--revision {revision} --dtype f32")).await;
    let longest = cases.iter().map(|case| case.output_ids.len() as i32).max();

    join_all(cases.into_iter().map(async |case| {
        let messages: Vec<_> =
            case.messages.into_iter().map(|Turn { role, content }| Message { role, content }).collect();
        let input =
            TokenizeRequest { model: model.clone(), prompt: case.prompt.clone(), messages: messages.clone() };
        assert_eq!(server.client().tokenize(input).await.unwrap().into_inner().token_ids, case.prompt_ids);
        let request =
            GenerateRequest { prompt: case.prompt, messages, max_tokens: longest, ..Default::default() };
        let generation = server.generate(request).await.unwrap();
        assert_eq!((generation.text, generation.token_ids), (case.text, case.output_ids));
    }))
    .await;
    server.assert_clean().await;
}
