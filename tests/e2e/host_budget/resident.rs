//! Whatever clients send, the scheduler stays within its idle size plus 1.25 times its budget.

use std::{fs, time::Duration};

use futures::future::join_all;
use plimsoll_proto::v1::{GenerateRequest, Tool, generate_response::Event};
use plimsoll_testing::{quick_or_full, sample};
use plimsoll_tests::{
    Server, as_json, fixture, model_with, peak_resident_kib, picture, showing, tiny,
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::{
    BUDGET, MIB, SMALL_BUDGET,
    calls::{CHAT, Call},
    shapes::{self, SHAPES},
};

/// This leaves room for a request's other fields within `--max-request-size`.
const LARGEST: usize = 4 * MIB - 4096;

struct Watched {
    server: Server,
    idle_kib: u64,
}

impl Watched {
    async fn start() -> Self {
        Self::watch(Server::serve(tiny(), &format!("{SMALL_BUDGET} --context 512")).await).await
    }

    async fn watch(server: Server) -> Self {
        server.assert_clean().await;
        let idle_kib = peak_resident_kib(server.process.pid());
        Self { server, idle_kib }
    }

    /// Sends `count` copies of a call at once, checks the bound, and returns each outcome.
    async fn send(&self, what: &str, call: &Call, count: usize) -> Vec<String> {
        let server = &self.server;
        let probe = async {
            loop {
                tokio::time::sleep(Duration::from_millis(100)).await;
                assert_eq!(server.http("/healthz").0, 200, "{what}");
            }
        };
        let outcomes = tokio::select! {
            outcomes = join_all((0..count).map(|_| call.send(server))) => outcomes,
            never = probe => never,
        };
        let grown =
            (peak_resident_kib(server.process.pid()).saturating_sub(self.idle_kib) << 10) as usize;
        println!(
            "{count} × {what}: {} MiB at most so far; {}",
            grown / MIB,
            outcomes[0]
        );
        assert!(
            grown <= BUDGET / 4 * 5,
            "{count} × {what}: grew by {} MiB",
            grown / MIB
        );
        assert!(!outcomes.contains(&"internal".to_owned()), "{what}");
        server.assert_clean().await;
        outcomes
    }

    /// Sends a call alone and then 20 times at once. Returns its outcome when alone.
    async fn alone_and_in_a_crowd(&self, what: &str, call: &Call) -> String {
        let alone = self.send(what, call, 1).await.remove(0);
        // A retry could not help a request that had the budget to itself.
        assert_ne!(alone, "too_many_bytes", "{what}");
        self.send(what, call, 20).await;
        alone
    }
}

/// One server gets all the cases, so that what one leaves in the heap counts against the next.
#[tokio::test]
async fn requests_of_every_shape_and_size_stay_within_the_budget() {
    let watched = Watched::start().await;
    let mut rng = StdRng::seed_from_u64(1);
    for (name, shape) in sample(SHAPES, 2, 1) {
        // Each size is drawn from its own range, so that some requests pass and some do not.
        let ranges = [16 << 10..256 << 10, 256 << 10..MIB, MIB..LARGEST];
        for range in sample(ranges, quick_or_full(1, 3), rng.random()) {
            let size = rng.random_range(range);
            let what = format!("{name} in {size} bytes");
            watched.alone_and_in_a_crowd(&what, &shape(size)).await;
        }
    }
}

#[tokio::test]
async fn requests_of_agents_stay_within_the_budget() {
    let watched = Watched::start().await;
    for (name, shape) in shapes::SHAPES_OF_AGENTS {
        watched.alone_and_in_a_crowd(name, &shape(300_000)).await;
    }
}

#[tokio::test]
async fn requests_to_embed_and_to_rerank_stay_within_the_budget() {
    for (model, shapes) in shapes::SHAPES_OF_RETRIEVAL {
        let folder = fixture("models").join(model);
        let watched = Watched::watch(Server::serve(&folder, SMALL_BUDGET).await).await;
        for (name, shape) in shapes {
            let outcome = watched.alone_and_in_a_crowd(name, &shape(MIB)).await;
            assert_eq!(outcome, "ok", "{name}");
        }
    }
}

#[tokio::test]
async fn tokenizing_stops_at_its_limit_and_at_the_budget() {
    let watched = Watched::start().await;
    let text = " information".repeat(20_000) + &"1234567890".repeat(300_000);
    for (text, outcome) in [
        (&text[..], "invalid_field"),
        (&text[..300_000], "request_too_large"),
        (&text[..70_000], "ok"),
    ] {
        assert_eq!(
            watched.send("a text", &shapes::tokenize(text), 1).await,
            [outcome]
        );
    }
}

#[tokio::test]
async fn the_items_of_a_grpc_message_are_counted_before_it_is_decoded() {
    let watched = Watched::start().await;
    for shape in [
        shapes::empty_messages,
        shapes::empty_tool_calls,
        shapes::empty_inputs,
    ] {
        let call = shape(2 * MIB);
        assert_eq!(watched.send(call.path, &call, 1).await, ["invalid_field"]);
    }
    let call = shapes::empty_messages(400_000);
    watched
        .alone_and_in_a_crowd("200,000 messages", &call)
        .await;
}

#[tokio::test]
async fn the_limit_on_parts_is_for_the_request_and_its_parsed_size_counts() {
    let watched = Watched::start().await;
    let call = shapes::parts(LARGEST);
    let alone = watched.send("14 messages", &call, 1).await;
    assert_eq!(alone, ["request_too_large"]);
    watched.send("14 messages", &call, 8).await;
    let call = shapes::parts(600_000);
    let (code, answer) = watched
        .server
        .ask(CHAT, str::from_utf8(&call.body).unwrap())
        .await;
    assert_eq!(code, 400);
    assert_eq!(
        answer["error"]["message"],
        "messages: has 193332 parts, but the limit is 100000"
    );
}

#[tokio::test]
async fn answers_with_log_probabilities_stay_within_the_budget() {
    let watched = Watched::start().await;
    let outcomes = watched.send("an echo", &shapes::echo(200), 20).await;
    assert!(outcomes.contains(&"too_many_bytes".to_owned()));
    assert_eq!(
        watched.send("a short echo", &shapes::echo(10), 1).await,
        ["ok"]
    );
}

#[tokio::test]
async fn generated_log_probabilities_count_against_the_budget() {
    let flags = "--max-bytes-in-flight 1MiB --max-request-size 64KiB";
    let server = Server::serve(tiny(), flags).await;
    let mut body = json!({
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 50, "n": 8, "ignore_eos": true, "logit_bias": {"70": 100},
    });
    assert_eq!(server.ask(CHAT, &body).await.0, 200);
    body["logprobs"] = true.into();
    body["top_logprobs"] = 20.into();
    let (code, answer) = server.ask(CHAT, &body).await;
    assert_eq!(code, 413);
    assert!(
        answer.to_string().contains("--max-bytes-in-flight"),
        "{answer}"
    );
    server.assert_clean().await;
}

#[tokio::test]
async fn a_chat_of_128_000_tokens_with_100_tools_and_images_passes_with_the_defaults() {
    let config = fs::read_to_string(fixture("models/llava/config.json")).unwrap();
    let config = config.replace("4096", "300000");
    let template = fs::read_to_string(fixture("models/llava/chat_template.jinja")).unwrap();
    let template =
        "{% if tools %}{{ tools | tojson }}<tool_call>{ }{% endif %}".to_owned() + &template;
    let files = [
        ("config.json", config.as_bytes()),
        ("chat_template.jinja", template.as_bytes()),
    ];
    let folder = model_with("llava", &files);
    let server = Server::serve(&folder, "--kv-cache-tokens 300000").await;

    let photo = |index| {
        let mut file = picture("wide.png");
        file.resize(2 * MIB, index);
        file
    };
    let field = json!({"type": "string", "description": "What the function needs to know"});
    let parameters = json!({"type": "object", "properties": {"a": field, "b": field, "c": field}});
    let tool = |index| Tool {
        name: format!("function_{index}"),
        description: "Looks something up. ".repeat(10),
        parameters: parameters.to_string(),
        strict: false,
    };
    // This model has a token for each byte. With the tools, the chat is charged more than 128,000
    // tokens of four bytes are.
    let mut chat = showing((0..4).map(photo), "What is this?", 1);
    let turn = crate::message("user", &"Some words. ".repeat(30));
    chat.messages.extend(vec![turn; 400]);
    let mut body = as_json(&chat);
    body["stream"] = true.into();
    let function = |Tool {
                        name, description, ..
                    }| {
        json!({"function": {"name": name, "description": description, "parameters": parameters}})
    };
    body["tools"] = (0..100).map(tool).map(function).collect();
    assert_eq!(server.post(CHAT, body).await.status(), 200);

    let tools = (0..100).map(tool).collect();
    let mut events = server
        .open(GenerateRequest { tools, ..chat })
        .await
        .unwrap();
    let Some(Event::Start(start)) = events.message().await.unwrap().unwrap().event else {
        panic!("no start event")
    };
    assert!(start.prompt_tokens > 200_000, "{start:?}");
}
