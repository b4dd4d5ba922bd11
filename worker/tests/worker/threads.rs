//! The threads that the CPU's kernels run on.

use std::{
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use plimsoll_worker::threads;

use crate::rig::Rig;

fn assert_each_task_runs_once(tasks: usize) {
    let runs = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
    threads::parallel_for(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
    assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
}

#[test]
fn each_task_runs_once_whoever_else_has_a_job() {
    let _rig = Rig::take();
    threads::set_count(4);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..20_000).for_each(|job| assert_each_task_runs_once(job % 9)));
        }
    });
    threads::parallel_for(5, assert_each_task_runs_once);
}

/// The barrier holds the job until every thread is in it, and the sleeps are long enough for each
/// thread that waits to fall asleep.
#[test]
fn threads_that_have_fallen_asleep_are_woken() {
    let _rig = Rig::take();
    threads::set_count(3);
    let all_present = Barrier::new(3);
    let finished = AtomicUsize::new(0);
    for job in 1..=3 {
        thread::sleep(Duration::from_millis(20));
        threads::parallel_for(3, |task| {
            all_present.wait();
            thread::sleep(Duration::from_millis(10) * task as u32);
            finished.fetch_add(1, Relaxed);
        });
        assert_eq!(finished.load(Relaxed), 3 * job);
    }
}

#[test]
fn an_error_on_any_thread_is_returned() {
    let _rig = Rig::take();
    for failing in [0, 50, 99] {
        let check = |item| if item == failing { Err(item) } else { Ok(()) };
        assert_eq!(threads::try_for_each(0..100, check), Err(failing));
    }
}
