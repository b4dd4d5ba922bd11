//! Who goes first, and who makes room for whom.

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const OUTPUT_LENGTHS: &[usize] = &[5, 50, 500, 100_000];

fn of(tenant: u32, limits: TenantLimits, prompt: usize) -> Arrival {
    Arrival {
        tenant: TenantId(tenant),
        limits,
        ..arrival(demand(prompt))
    }
}

/// A request of the simulation in [`shares`].
struct Progress {
    tenant: usize,
    output_left: usize,
    uncounted_prompt: usize,
}

/// Simulates tenants that each keep their queue full of requests for a given length of output. The
/// first tenant has a head start, and each step gives every running request a token. Returns each
/// tenant's share of the tokens after the head start.
fn shares(sequences: usize, tenants: &[(TenantLimits, usize)]) -> Vec<f64> {
    const HEAD_START: usize = 1000;
    const PROMPT: usize = 4;
    let mut world = World::new(&[(1000, sequences)]);
    let mut requests = BTreeMap::new();
    let mut tokens = vec![0; tenants.len()];
    for step in 0..6000 {
        let active = if step < HEAD_START {
            &tenants[..1]
        } else {
            tenants
        };
        for (tenant, &(limits, output_left)) in active.iter().enumerate() {
            while let Ok(request) = world.enter(of(tenant as u32, limits, PROMPT)) {
                let progress = Progress {
                    tenant,
                    output_left,
                    uncounted_prompt: PROMPT,
                };
                requests.insert(request, progress);
            }
        }
        world.report_and_deliver();
        for (request, placement) in world.running.clone() {
            let id = request.unwrap();
            world.admission.generated(id, false, world.now);
            let progress = requests.get_mut(&id).unwrap();
            if step >= HEAD_START {
                tokens[progress.tenant] += 1 + progress.uncounted_prompt;
            }
            progress.uncounted_prompt = 0;
            progress.output_left -= 1;
            if progress.output_left == 0 {
                world.running.retain(|(other, _)| *other != request);
                world.finish((request, placement));
            }
        }
    }
    let total: usize = tokens.iter().sum();
    tokens
        .iter()
        .map(|own| *own as f64 / total as f64)
        .collect()
}

proptest! {
    #![proptest_config(crate::seeded(30))]

    #[test]
    fn a_flood_leaves_another_tenant_its_share_whatever_the_lengths(
        sequences in 2..12_usize,
        lengths in [prop::sample::select(OUTPUT_LENGTHS), prop::sample::select(OUTPUT_LENGTHS)],
    ) {
        let shares = shares(sequences, &lengths.map(|length| (TenantLimits::default(), length)));
        prop_assert!(shares[1] >= 0.45, "{shares:?}");
    }
}

#[test]
fn shares_follow_weights() {
    let weighted = |weight| TenantLimits {
        weight,
        ..TenantLimits::default()
    };
    let shares = shares(12, &[1, 2, 3].map(|weight| (weighted(weight), 40)));
    for (weight, share) in (1..).zip(&shares) {
        let fair_share = f64::from(weight) / 6.0;
        assert!((share - fair_share).abs() < 0.03, "{shares:?}");
    }
}

#[test]
fn a_tenants_limits_hold_only_that_tenant() {
    let mut world = World::new(&[(100, 9)]);
    let limits = TenantLimits {
        max_running: Some(2),
        max_queue: Some(1),
        ..TenantLimits::default()
    };
    let outcomes = [0; 4].map(|_| {
        world
            .enter(of(1, limits, 5))
            .map(|request| world.is_running(request))
    });
    assert_eq!(
        outcomes,
        [
            Ok(true),
            Ok(true),
            Ok(false),
            Err(Refusal::QueueFull { max_queue: 1 })
        ]
    );

    let limits = TenantLimits {
        tokens_per_minute: Some(60),
        ..TenantLimits::default()
    };
    let request = world.enter(of(2, limits, 50)).unwrap();
    for _ in 0..20 {
        world.admission.generated(request, false, world.now);
    }
    assert_eq!(
        world.enter(of(2, limits, 1)),
        Err(Refusal::RateLimited {
            tokens_per_minute: 60,
            wait: 10 * SECOND
        })
    );
    let of_another_tenant = world.arrive(5).unwrap();
    assert!(world.is_running(of_another_tenant));
    world.wait(10 * SECOND);
    let after_the_wait = world.enter(of(2, limits, 1)).unwrap();
    assert!(world.is_running(after_the_wait));
}

#[test]
fn a_higher_priority_goes_first_and_pauses_a_lower_one_but_not_for_ever() {
    let mut world = World::new(&[(100, 1)]);
    let with = |priority| Arrival {
        priority,
        ..arrival(demand(5))
    };
    let low = world.enter(with(1)).unwrap();
    world.report_and_deliver();
    let [usual, high] = [0, -1].map(|priority| world.enter(with(priority)).unwrap());
    world.report_and_deliver();
    world.report_and_deliver();
    assert_eq!(world.displaced, [low]);
    assert!(world.is_running(high));

    world.wait(20 * SECOND);
    let late = world.enter(with(-1)).unwrap();
    for next in [usual, low, late] {
        world.round();
        assert!(world.is_running(next));
    }
}

#[test]
fn small_requests_pass_a_large_one_that_must_wait_long_and_make_way_as_soon_as_it_could_start() {
    let mut world = World::new(&[(10, 9)]);
    let [first, large] = [127, 127].map(|prompt| world.arrive(prompt).unwrap());
    let small = [5, 5].map(|prompt| world.arrive(prompt).unwrap());
    world.report_and_deliver();
    assert!(
        !world.is_running(small[0]),
        "at first the worker is left to drain"
    );
    world.wait(SECOND);
    world.report_and_deliver();
    assert!(small.iter().all(|request| world.started.contains(request)));

    // The small requests grow, and are then all that is in the way.
    for &(request, placement) in &world.running {
        if request == Some(first) {
            continue;
        }
        for _ in 0..16 {
            world
                .admission
                .generated(request.unwrap(), false, world.now);
        }
        world.workers[0].held.insert(placement.lease, Pages(2));
    }
    world.round();
    world.report_and_deliver();
    assert!(world.started.contains(&large));
    assert_eq!(world.displaced, [small[1]]);
    assert!(world.is_running(small[0]));
}

#[test]
fn a_request_that_has_begun_goes_on_however_deep_its_tenant_is_in_debt() {
    let mut world = World::new(&[(100, 9)]);
    let limits = TenantLimits {
        tokens_per_minute: Some(10),
        ..TenantLimits::default()
    };
    let first = world.enter(of(1, limits, 500)).unwrap();
    let later_prompt = Arrival {
        kind: ArrivalKind::LaterPrompt,
        ..of(1, limits, 5)
    };
    let second = world.enter(later_prompt).unwrap();
    world.report_and_deliver();
    world.started.clear();
    world.admission.requeue(first, demand(501));
    world.report_and_deliver();
    assert!(world.is_running(first));
    assert!(!world.is_running(second));
}

#[test]
fn suspects_that_wait_for_each_other_hold_nobody_up() {
    let mut world = World::new(&[(100, 9)]);
    let limits = TenantLimits {
        max_queue: Some(999),
        ..TenantLimits::default()
    };
    for _ in 0..100 {
        let mut suspect = of(0, limits, 5);
        suspect.demand.suspect = true;
        world.enter(suspect).unwrap();
    }
    let request = world.enter(of(0, limits, 5)).unwrap();
    assert!(world.is_running(request));
}

#[test]
fn each_waiting_request_is_shown_under_its_cause() {
    let mut admission = World::new(&[(15, 2)]).admission;
    let now = Duration::ZERO;
    let limited = [
        TenantLimits {
            max_running: Some(1),
            ..TenantLimits::default()
        },
        TenantLimits {
            tokens_per_minute: Some(1),
            ..TenantLimits::default()
        },
        TenantLimits::default(),
    ];
    let mut last_requests = Vec::new();
    for (tenant, limits) in (0..).zip(limited) {
        let requests = [0; 3].map(|_| admission.enqueue(of(tenant, limits, 5), now).unwrap());
        last_requests.push(requests[2]);
        admission.decide(now);
    }
    let none = TenantLoad::default();
    let expected = [
        TenantLoad {
            running: 1,
            at_max_running: 2,
            ..none
        },
        TenantLoad {
            running: 1,
            at_rate_limit: 2,
            ..none
        },
        TenantLoad {
            workers_full: 3,
            ..none
        },
    ];
    let loads: Vec<_> = admission.tenant_loads(now).into_values().collect();
    assert_eq!(loads, expected);
    let reasons = [
        WaitReason::MaxRunning,
        WaitReason::RateLimit,
        WaitReason::WorkersFull,
    ];
    for (request, reason) in last_requests.iter().zip(reasons) {
        assert_eq!(admission.wait_reason(*request, now), Some(reason));
    }

    admission.worker_left(id(0));
    admission.decide(now);
    assert_eq!(
        admission.tenant_loads(now)[&TenantId(2)],
        TenantLoad {
            unschedulable: 3,
            ..none
        }
    );
    assert_eq!(
        admission.wait_reason(last_requests[2], now),
        Some(WaitReason::Unschedulable)
    );
}
