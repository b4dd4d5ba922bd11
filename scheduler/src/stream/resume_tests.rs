//! The resuming of sequences whose workers die, or hand them back.
//!
//! A real scheduler calls scripted workers in this process. A worker does nothing until the test
//! tells it to, so each test forces one order of events without sleeping.

use std::{sync::Arc, time::Duration};

use axum::http::HeaderMap;
use futures::{
    StreamExt,
    channel::mpsc,
    stream::{self, BoxStream},
};
use plimsoll_proto::{
    Failure,
    v1::{FinishReason, Sampling},
    worker::v1::{
        self as proto, DeclineReason,
        generate_response::Event as WorkerEvent,
        worker_server::{Worker, WorkerServer},
    },
};
use plimsoll_units::Bytes;
use prost::Message;
use tokio::{net::TcpListener, sync::watch, task::JoinHandle, time};
use tokio_util::sync::CancellationToken;
use tonic::{
    Response, Status,
    transport::{Server, server::TcpIncoming},
};

use super::{Event, StreamLimits};
use crate::{
    access::{Access, RequestId},
    fleet::{self, DialOptions, Dialer},
    request::{Input, Request, Settings},
    scheduler::Scheduler,
};

const PROMPT: [u32; 2] = [70, 71];
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// No other timeout of the scheduler's runs out during a test.
const NEVER: Duration = Duration::from_secs(3600);

type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// A `Generate` call, which the test answers.
struct Call {
    request: proto::GenerateRequest,
    replies: mpsc::Sender<Result<proto::GenerateResponse, Status>>,
}

impl Call {
    fn send(&mut self, event: WorkerEvent) {
        let reply = proto::GenerateResponse { event: Some(event) };
        self.replies.try_send(Ok(reply)).unwrap();
    }

    fn accept(&mut self) {
        self.send(WorkerEvent::Accepted(proto::Accepted {}));
    }

    fn token(&mut self, id: u32, finish: FinishReason) {
        self.send(WorkerEvent::Token(proto::Token {
            id,
            finish: finish.into(),
            ..Default::default()
        }));
    }

    fn hand_back(mut self, reason: DeclineReason) {
        self.send(WorkerEvent::Declined(proto::Declined {
            reason: reason.into(),
            needed_pages: 0,
        }));
    }

    fn fail(mut self, status: Status) {
        self.replies.try_send(Err(status)).unwrap();
    }

    /// Ends the call as a dying process does: with no failure of the worker's own.
    fn break_off(self) {
        self.fail(Status::unknown("connection reset"));
    }
}

struct Service {
    calls: mpsc::Sender<Call>,
    serial: watch::Receiver<u64>,
}

#[tonic::async_trait]
impl Worker for Service {
    type DescribeStream = Replies<proto::DescribeResponse>;
    type WatchStream = Replies<proto::WatchResponse>;
    type GenerateStream = Replies<proto::GenerateResponse>;

    async fn describe(
        &self,
        call: tonic::Request<proto::DescribeRequest>,
    ) -> Result<Response<Self::DescribeStream>, Status> {
        assert_eq!(call.get_ref().protocol_version, 1);
        let model = proto::Model {
            tokenizer_json: include_bytes!("../../../tests/models/tiny/tokenizer.json").into(),
            vocab_size: 259,
            sampling: Some(Sampling::default()),
            ..Default::default()
        };
        let description = proto::Description {
            model: Some(model),
            page_tokens: 16,
            max_context_tokens: 64,
            ..Default::default()
        };
        let piece = description.encode_to_vec();
        let reply = proto::DescribeResponse { piece };
        Ok(Response::new(stream::iter([Ok(reply)]).boxed()))
    }

    /// The worker always has room, and reports so whenever the test has changed `self.serial`.
    async fn watch(
        &self,
        _: tonic::Request<proto::WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let mut serials = self.serial.clone();
        serials.mark_changed();
        let reports = stream::unfold(serials, async |mut serials| {
            serials.changed().await.ok()?;
            let report = proto::WatchResponse {
                serial: *serials.borrow_and_update(),
                spare_pages: 100,
                usable_pages: 100,
                spare_sequences: 10,
                ..Default::default()
            };
            Some((Ok(report), serials))
        });
        Ok(Response::new(reports.boxed()))
    }

    async fn generate(
        &self,
        call: tonic::Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        let (replies, stream) = mpsc::channel(8);
        let request = call.into_inner();
        self.calls
            .clone()
            .try_send(Call { request, replies })
            .unwrap();
        Ok(Response::new(stream.boxed()))
    }
}

/// The test's end of a worker.
struct ScriptedWorker {
    calls: mpsc::Receiver<Call>,
    serial: watch::Sender<u64>,
}

impl ScriptedWorker {
    /// Starts a worker, and has the scheduler follow it.
    async fn join(scheduler: &Scheduler) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        let (call_sender, calls) = mpsc::channel(8);
        let (serial, serials) = watch::channel(1);
        let service = WorkerServer::new(Service {
            calls: call_sender,
            serial: serials,
        });
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));

        let fleet = Arc::clone(&scheduler.fleet);
        let dialer = Dialer::new(DialOptions::default(), &[]).unwrap();
        tokio::spawn(async move { fleet::discover(&fleet, vec![address], dialer).await });
        Self { calls, serial }
    }

    /// Sends one more report that shows room.
    fn report(&self) {
        self.serial.send_modify(|serial| *serial += 1);
    }
}

/// Starts a client that asks for two tokens.
async fn ask(scheduler: &Scheduler) -> JoinHandle<Result<Vec<u32>, Failure>> {
    let headers = HeaderMap::new();
    let caller = scheduler.access.caller(&headers, RequestId::of(&headers));
    let request = Request {
        model: String::new(),
        inputs: vec![Input::TokenIds(PROMPT.map(|id| id as i32).into())],
        settings: Settings {
            max_tokens: Some(2),
            ..Settings::default()
        },
        constraint: None,
    };
    let generation = scheduler.generate(caller.unwrap(), Ok(request), None).await;
    let mut events = generation.unwrap().events;
    tokio::spawn(async move {
        let mut token_ids = Vec::new();
        while let Some(event) = events.next().await {
            if let Event::Delta(delta) = event? {
                token_ids.extend(delta.tokens.iter().map(|token| token.id));
            }
        }
        Ok(token_ids)
    })
}

/// A scheduler, and one client of it that has asked for two tokens.
struct Scene {
    scheduler: Scheduler,
    client: JoinHandle<Result<Vec<u32>, Failure>>,
}

impl Scene {
    async fn start(max_replays: u32) -> (Self, ScriptedWorker) {
        Self::with_stall_timeout(max_replays, STALL_TIMEOUT).await
    }

    async fn with_stall_timeout(
        max_replays: u32,
        stall_timeout: Duration,
    ) -> (Self, ScriptedWorker) {
        let limits = StreamLimits {
            stall_timeout,
            read_timeout: NEVER,
            max_replays,
            drain_expired: CancellationToken::new(),
        };
        let access = Access::new(None).await.unwrap();
        let scheduler =
            Scheduler::new(access, limits, 10, Bytes::mib(1), NEVER, Default::default());
        let worker = ScriptedWorker::join(&scheduler).await;
        scheduler
            .fleet
            .readiness()
            .wait_for(|ready| *ready)
            .await
            .unwrap();

        let client = ask(&scheduler).await;
        (Self { scheduler, client }, worker)
    }

    /// The scheduler's next call to this worker. The request must not end before that.
    async fn call_to(&mut self, worker: &mut ScriptedWorker) -> Call {
        tokio::select! {
            call = worker.calls.next() => call.unwrap(),
            ending = &mut self.client => panic!("the request ended with {ending:?}"),
        }
    }

    /// Waits until the request has left its worker and is back in the queue.
    async fn requeued(&self) {
        while self.scheduler.status().requests_waiting == 0 {
            assert!(!self.client.is_finished(), "the request ended");
            tokio::task::yield_now().await;
        }
    }
}

/// The two failures must come within `SAME_LOSS_WINDOW` of real time. One report and one call over
/// the loopback interface are all that lie between them.
#[tokio::test]
async fn a_dead_worker_whose_last_report_draws_the_request_back_costs_one_replay() {
    let (mut scene, mut dying) = Scene::start(1).await;
    let mut call = scene.call_to(&mut dying).await;
    call.accept();
    call.break_off();
    scene.requeued().await;

    // A report from before the death arrives late, so the request is sent to the same worker.
    dying.report();
    scene.call_to(&mut dying).await.break_off();
    scene.requeued().await;

    let mut healthy = ScriptedWorker::join(&scene.scheduler).await;
    let mut call = scene.call_to(&mut healthy).await;
    call.accept();
    call.token(80, FinishReason::Unspecified);
    call.token(81, FinishReason::Length);
    assert_eq!(scene.client.await.unwrap(), Ok(vec![80, 81]));
}

/// The watch stream may tell of a death later than the requests that were on the worker do.
#[tokio::test]
async fn a_request_that_is_placed_on_a_worker_after_its_death_loses_no_replay() {
    let (mut scene, mut dying) = Scene::start(0).await;
    let mut call = scene.call_to(&mut dying).await;
    call.accept();
    call.break_off();
    let ending = (&mut scene.client).await.unwrap();
    assert!(matches!(ending, Err(Failure::WorkerLost(_))), "{ending:?}");

    scene.client = ask(&scene.scheduler).await;
    scene.call_to(&mut dying).await.break_off();
    scene.requeued().await;
    let mut healthy = ScriptedWorker::join(&scene.scheduler).await;
    let mut call = scene.call_to(&mut healthy).await;
    call.accept();
    call.token(80, FinishReason::Length);
    assert_eq!(scene.client.await.unwrap(), Ok(vec![80]));
}

#[tokio::test]
async fn two_dead_workers_cost_two_replays() {
    let (mut scene, mut first) = Scene::start(1).await;
    scene.call_to(&mut first).await.break_off();
    scene.requeued().await;

    let mut second = ScriptedWorker::join(&scene.scheduler).await;
    scene.call_to(&mut second).await.break_off();
    let ending = scene.client.await.unwrap();
    assert!(matches!(ending, Err(Failure::WorkerLost(_))), "{ending:?}");
}

/// A worker compiles a request's grammar and decodes its images before it accepts the request.
#[tokio::test]
async fn a_request_resumes_if_its_worker_dies_while_preparing_it() {
    let (mut scene, mut dying) = Scene::start(1).await;
    scene.call_to(&mut dying).await.break_off();
    scene.requeued().await;

    let mut healthy = ScriptedWorker::join(&scene.scheduler).await;
    let mut call = scene.call_to(&mut healthy).await;
    assert_eq!(call.request.token_ids, PROMPT);
    call.accept();
    call.token(80, FinishReason::Unspecified);
    call.token(81, FinishReason::Length);
    assert_eq!(scene.client.await.unwrap(), Ok(vec![80, 81]));
}

/// This is why a failing worker must exit without cancelling the work that it does for requests.
#[tokio::test]
async fn a_failure_that_a_worker_sends_itself_is_not_replayed() {
    let (mut scene, mut worker) = Scene::start(3).await;
    let failure = Failure::Internal("the grammar compiler failed".to_owned());
    scene.call_to(&mut worker).await.fail(failure.into());
    let ending = scene.client.await.unwrap();
    assert!(matches!(ending, Err(Failure::Internal(_))), "{ending:?}");
}

async fn outlast_the_stall_timeout() {
    time::pause();
    time::advance(STALL_TIMEOUT * 2).await;
    time::resume();
}

/// A worker that gives no reason is of an older release, and may be draining.
#[tokio::test]
async fn time_in_the_queue_between_two_hand_backs_is_no_stall() {
    for reason in [
        DeclineReason::Draining,
        DeclineReason::Unspecified,
        DeclineReason::OutOfMemory,
    ] {
        let (mut scene, mut worker) = Scene::start(0).await;
        for _ in 0..2 {
            let mut call = scene.call_to(&mut worker).await;
            call.accept();
            call.hand_back(reason);
            scene.requeued().await;
            outlast_the_stall_timeout().await;
            worker.report();
        }
        let mut call = scene.call_to(&mut worker).await;
        call.accept();
        call.token(80, FinishReason::Unspecified);
        call.token(81, FinishReason::Length);
        assert_eq!(scene.client.await.unwrap(), Ok(vec![80, 81]));
    }
}

#[tokio::test]
async fn hand_backs_for_lack_of_memory_are_a_stall_and_drains_are_not() {
    for reason in [DeclineReason::Draining, DeclineReason::OutOfMemory] {
        let (mut scene, mut worker) = Scene::with_stall_timeout(0, Duration::ZERO).await;
        let mut call = scene.call_to(&mut worker).await;
        call.accept();
        call.hand_back(reason);
        scene.requeued().await;
        worker.report();

        let mut call = scene.call_to(&mut worker).await;
        call.accept();
        call.hand_back(reason);
        if reason == DeclineReason::Draining {
            scene.requeued().await;
        } else {
            let ending = scene.client.await.unwrap();
            assert!(matches!(ending, Err(Failure::OutOfMemory(_))), "{ending:?}");
        }
    }
}
