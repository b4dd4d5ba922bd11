//! A 4-bit model on one GPU that is too small for it and one that is not, with no flags.
//! `make small-card` runs this in the geometry of a 7B model, on 4 and 6 GiB.

use futures::future::try_join_all;
use plimsoll_proto::v1::GenerateRequest;
use plimsoll_tests::{Server, peak_resident_kib, random_gptq};
use tonic::Code;

use crate::{assert_failure, message, request};

const MIB: u64 = 1 << 20;

#[tokio::test]
async fn a_quantised_model_loads_serves_its_whole_context_and_keeps_memory_flat() {
    // The simulator takes seconds for each step of the full model.
    let (folder, cards, burst) = match std::env::var_os("FULL_SIZE") {
        Some(_) => (random_gptq(32, 4096, 11_008), ["4GiB", "6GiB"], 4),
        None => (random_gptq(8, 256, 768), ["450MiB", "600MiB"], 100),
    };
    for (card, offloads) in cards.into_iter().zip([true, false]) {
        // Each worker of a test has one thread, unless it is told otherwise.
        let server = Server::serve(&folder, &format!("--device sim:{card} --threads 2")).await;
        let worker = server.status().await.workers.remove(0);
        let loaded = worker.memory.unwrap();
        let host_peak = peak_resident_kib(worker.pid) << 10;
        assert_eq!(worker.max_context_tokens, 2048);
        // A simulated GPU's weights are in host memory too.
        let beyond = host_peak - loaded.offloaded_bytes - loaded.weights_bytes;
        assert!(beyond <= 1024 * MIB, "{} MiB", beyond / MIB);

        let chat = |length| {
            let messages = vec![message("user", &"x".repeat(length))];
            server.generate(GenerateRequest {
                messages,
                ..request("", 100)
            })
        };
        let full = chat(2025).await.unwrap();
        assert_eq!(full.start.prompt_tokens, 2044);
        assert_eq!(full.token_ids.len(), 4);
        let refusal = chat(2029).await.unwrap_err();
        assert_failure(&refusal, Code::InvalidArgument, "CONTEXT_LENGTH_EXCEEDED");

        let mut readings = Vec::new();
        for round in 0..10 {
            let ask = |index| {
                server.generate(GenerateRequest {
                    token_ids: vec![round * 100 + index],
                    ..request("", 1)
                })
            };
            try_join_all((0..burst).map(ask)).await.unwrap();
            readings.push(server.status().await.workers[0].memory.unwrap());
        }
        let warm = readings[1];
        for later in &readings[2..] {
            assert!(
                later.used_bytes <= warm.used_bytes + 20 * MIB,
                "{readings:?}"
            );
            assert!(
                later.offloaded_bytes <= warm.offloaded_bytes,
                "{readings:?}"
            );
        }
        server.assert_clean().await;

        let after = server.status().await.workers.remove(0);
        let memory = after.memory.unwrap();
        assert!(memory.peak_bytes <= memory.planned_peak_bytes, "{after:?}");
        let has_offloaded = worker.offloaded_layers > 0 || after.weight_moves > 0;
        assert_eq!(has_offloaded, offloads);
        assert_eq!(after.oom_recoveries, 0, "{after:?}");
        assert!(
            memory.offloaded_bytes <= memory.offloaded_planned_peak_bytes,
            "{after:?}"
        );
        println!(
            "{card}: {} layers offloaded at the start; weights {} MiB on the card and {} on the host; \
             card peak {} of {} planned; \
             loading took {} MiB of host memory beyond the weights",
            worker.offloaded_layers,
            loaded.weights_bytes / MIB,
            loaded.offloaded_bytes / MIB,
            memory.peak_bytes / MIB,
            memory.planned_peak_bytes / MIB,
            beyond / MIB
        );
    }
}
