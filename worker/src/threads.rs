//! The threads that share the work of the CPU's kernels.
//!
//! A step is hundreds of jobs of a few microseconds each, on cores that other processes want too.
//! So a job waits only for the tasks that have been taken, and never for a thread that has not
//! turned up, as OpenMP's barriers do. A thread that has nothing to do soon offers its core to
//! others, which makes it likely to lose the core between tasks rather than in the middle of one.
#![allow(unsafe_code)]

use std::{
    hint,
    panic::{self, AssertUnwindSafe},
    process, ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// A thread that waits keeps its core for this long, which covers most gaps inside a step.
const SPIN_TIME: Duration = Duration::from_micros(20);
/// It then yields its core until this time, which covers the gap between steps, and then sleeps.
const YIELD_TIME: Duration = Duration::from_micros(500);

/// The threads that a job runs on, the caller's among them.
static COUNT: AtomicUsize = AtomicUsize::new(1);
/// Whoever holds this lock is the one that may post a job.
static HELPERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static BOARD: Board = Board {
    job: AtomicPtr::new(ptr::null_mut()),
    untaken: AtomicUsize::new(0),
    unfinished: AtomicUsize::new(0),
};

#[repr(align(128))]
struct Board {
    /// It is valid while any task is unfinished.
    job: AtomicPtr<Job<'static>>,
    untaken: AtomicUsize,
    unfinished: AtomicUsize,
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
    owner: Thread,
}

pub fn count() -> usize {
    COUNT.load(Relaxed)
}

/// Sets the number of threads, for our kernels and for libtorch's.
pub fn set_count(threads: usize) {
    COUNT.store(threads.max(1), Relaxed);
    tch::set_num_threads(count() as i32);
}

/// Leaves libtorch only the calling thread. Its own threads would spin on the cores that ours need,
/// and between our kernels it has little to do.
pub fn take_from_libtorch() {
    tch::set_num_threads(1);
}

/// Runs work that libtorch does most of.
pub fn lend_to_libtorch<T>(work: impl FnOnce() -> T) -> T {
    let before = tch::get_num_threads();
    tch::set_num_threads(count() as i32);
    let result = work();
    tch::set_num_threads(before);
    result
}

/// Runs `run(0)` to `run(tasks - 1)`, and waits for them all. If another job is running, the caller
/// does them all itself.
pub fn parallel_for(tasks: usize, run: impl Fn(usize) + Sync) {
    let wanted_helpers = count().min(tasks).saturating_sub(1);
    match HELPERS.try_lock() {
        Ok(mut helpers) if wanted_helpers > 0 => {
            hire(&mut helpers, wanted_helpers);
            share(tasks, &run, &helpers[..wanted_helpers.min(helpers.len())]);
        }
        _ => (0..tasks).for_each(run),
    }
}

/// Gives each item to `work` on some thread. A thread stops at its first error.
pub fn try_for_each<T, E: Send>(
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let items = Mutex::new(items);
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
    let outcome = Mutex::new(Ok(()));
    parallel_for(count(), |_| {
        if let Err(error) = std::iter::from_fn(next).try_for_each(&work) {
            *outcome.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
        }
    });
    outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
}

pub fn for_each<T>(items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let Ok(()) = try_for_each(items, |item| {
        work(item);
        Ok::<_, std::convert::Infallible>(())
    });
}

/// If the system refuses a thread, the jobs run on fewer.
fn hire(helpers: &mut Vec<Thread>, wanted: usize) {
    let help = || {
        loop {
            wait_until(|| BOARD.untaken.load(Relaxed) > 0);
            while let Some(untaken) = take_task() {
                run_task(untaken, true);
            }
        }
    };
    while helpers.len() < wanted {
        match thread::Builder::new()
            .name("kernels".to_owned())
            .spawn(help)
        {
            Ok(handle) => helpers.push(handle.thread().clone()),
            Err(_) => return COUNT.store(helpers.len() + 1, Relaxed),
        }
    }
}

/// The caller holds the lock of [`HELPERS`], and `tasks` is at least 1.
fn share(tasks: usize, run: &(dyn Fn(usize) + Sync), helpers: &[Thread]) {
    let job = Job {
        tasks,
        run,
        owner: thread::current(),
    };
    BOARD
        .job
        .store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
    BOARD.unfinished.store(tasks, Relaxed);
    // The first task is always the caller's, so each thread tends to meet the same data again.
    BOARD.untaken.store(tasks - 1, Release);
    helpers.iter().for_each(Thread::unpark);

    run_task(tasks, false);
    while let Some(untaken) = take_task() {
        run_task(untaken, false);
    }
    wait_until(|| BOARD.unfinished.load(Acquire) == 0);
}

/// Returns how many tasks were untaken before this one was taken.
fn take_task() -> Option<usize> {
    let take = |untaken: usize| untaken.checked_sub(1);
    BOARD.untaken.fetch_update(Acquire, Relaxed, take).ok()
}

fn run_task(untaken: usize, is_helper: bool) {
    // SAFETY: this thread has a task that is unfinished, so the job's owner is still in `share`.
    let job = unsafe { &*BOARD.job.load(Relaxed) };
    // Unwinding would free the job under the other threads.
    if panic::catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - untaken))).is_err() {
        process::abort();
    }
    let owner = is_helper.then(|| job.owner.clone());
    if BOARD.unfinished.fetch_sub(1, Release) == 1 {
        owner.iter().for_each(Thread::unpark);
    }
}

/// Whoever makes the condition true must then unpark this thread.
fn wait_until(is_ready: impl Fn() -> bool) {
    let mut start = Instant::now();
    while !is_ready() {
        match start.elapsed() {
            waited if waited < SPIN_TIME => hint::spin_loop(),
            waited if waited < YIELD_TIME => thread::yield_now(),
            _ => {
                thread::park();
                start = Instant::now();
            }
        }
    }
}
