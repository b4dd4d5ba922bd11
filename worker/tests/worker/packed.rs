//! Weights that stay packed: what they cost, and what `--quantize` does to them.

use plimsoll_model::{
    Dtype,
    config::{Bits, QuantScheme},
};
use plimsoll_units::Bytes;
use plimsoll_worker::{
    backend::{
        Backend,
        cpu::{Cpu, Isa},
    },
    device::shim,
    weights::{Floats, HostMatrix, quantize},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::json;
use tch::{Device, Kind, Tensor};

use crate::rig::{self, Rig};

fn round_trip(weight: &Tensor, bits: Bits) -> Tensor {
    let (rows, columns) = weight.size2().unwrap();
    let read =
        |rows: std::ops::Range<usize>| Ok(weight.narrow(0, rows.start as i64, rows.len() as i64));
    let floats = Floats {
        rows: rows as usize,
        columns: columns as usize,
        read: &read,
    };
    let scheme = QuantScheme { bits, group: 64 };
    let packed = quantize(&floats, &[rows as usize], scheme).unwrap();
    let matrix = Cpu::new(Isa::best(), Dtype::F32)
        .matrix(HostMatrix::Quantized(packed))
        .unwrap();
    let identity = Tensor::eye(columns, (Kind::Float, Device::Cpu));
    matrix.multiply(&identity).unwrap().tr()
}

/// The standard deviation of rounding errors, as a fraction of that of `normal`'s weights.
fn relative_error(errors: &Tensor) -> f64 {
    errors.std(false).double_value(&[]) / 0.02
}

fn relative_distance(got: &Tensor, expected: &Tensor) -> f64 {
    ((got - expected).norm() / expected.norm()).double_value(&[])
}

/// Normally distributed weights, with a standard deviation of 0.02.
fn normal(rows: usize, columns: usize) -> Tensor {
    let uniform: Vec<f32> = SmallRng::seed_from_u64(0)
        .random_iter()
        .take(rows * columns)
        .collect();
    Tensor::from_slice(&uniform)
        .clamp_min(1e-7)
        .special_ndtri()
        .view([rows as i64, -1])
        * 0.02
}

#[test]
fn a_few_large_columns_do_not_coarsen_the_others() {
    let _rig = Rig::take();
    let weight = normal(5000, 250);
    let _ = weight.slice(1, 0, None, 64).g_mul_scalar_(10.0);
    // Levels spread evenly from the least to the greatest of 64 normal numbers are off by 0.09
    // in 4 bits, and by 0.0053 in 8.
    for (bits, most) in [(Bits::Four, 0.088), (Bits::Eight, 0.0054)] {
        let errors = round_trip(&weight, bits) - &weight;
        let error = relative_error(&errors.narrow(1, 1, 63));
        assert!(error < most, "{error}");
    }
}

#[test]
fn an_outlier_in_each_group_costs_little() {
    let _rig = Rig::take();
    let weight = normal(512, 256);
    for row in 0..512 {
        let _ = weight.get(row).slice(0, row % 64, None, 64).fill_(0.2);
    }
    // Levels spread evenly up to the outlier would be off by 0.24.
    let errors = round_trip(&weight, Bits::Four) - &weight;
    let error = relative_error(&errors);
    assert!(error < 0.14, "{error}");
}

#[test]
fn equal_weights_stay_equal_and_a_nan_is_not_hidden() {
    let _rig = Rig::take();
    let rows = |values: &[f32]| Tensor::from_slice(values).view([-1, 1]).repeat([1, 70]);
    let weight = rows(&[0.0, 0.25, -3.0, 1e-20]);
    assert!(round_trip(&weight, Bits::Four).allclose(&weight, 2e-3, 1e-6, false));
    let with_nan = round_trip(&rows(&[1.0, f32::NAN]), Bits::Four);
    assert_eq!(with_nan.get(1).isnan().all().int64_value(&[]), 1);
}

#[test]
fn quantize_stays_near_the_floats_on_every_backend_and_architecture() {
    let rig = Rig::take();
    let prompt: Vec<u32> = (0..40).collect();
    for model in ["tiny", "ragged", "gpt2"] {
        let logits = |device, flags: &str| {
            let mut all = Vec::new();
            let mut runner = rig.load(device, &rig::model(model), flags);
            rig::teach(&mut runner, &[prompt.split_at(1)], |_, _, row| {
                all.extend(row)
            });
            Tensor::from_slice::<f32>(&all)
        };
        let floats = logits("cpu", "--dtype f32");
        for (choice, range) in [("int8", 0.001..0.05), ("int4", 0.05..0.6)] {
            let packed = logits("cpu", &format!("--dtype f32 --quantize {choice}"));
            let distance = relative_distance(&packed, &floats);
            assert!(range.contains(&distance), "{model} {choice}: {distance}");
            for device in ["sim:1GiB", "sim:1GiB@7.5"] {
                let on_gpu = logits(device, &format!("--quantize {choice}"));
                let distance = relative_distance(&on_gpu, &packed);
                assert!(distance < 0.08, "{model} {choice} on {device}");
            }
        }
    }
}

#[test]
fn packed_weights_take_what_the_plan_says() {
    let rig = Rig::take();
    let folder = rig::random_model(
        &json!({"hidden_size": 512, "head_dim": 128, "intermediate_size": 1024, "vocab_size": 100}),
    );
    for (flags, bits) in [
        ("", 16.0),
        ("--quantize int8", 8.5),
        ("--quantize int4", 4.5),
        ("--quantize int4 --dtype f16", 4.5),
    ] {
        let before = shim::card_memory(0).unwrap().allocated;
        let runner = rig.load("sim:1GiB", folder.path(), flags);
        let planned = runner.plan.weights;
        let held = Bytes(shim::card_memory(0).unwrap().allocated - before);
        assert!(
            held.0.abs_diff(planned.0) < 16 << 10,
            "{flags}: {held:?} for {planned:?}"
        );
        let bits_per_weight = planned.0 as f64 * 8.0 / runner.model.parameters() as f64;
        assert!((0.0..0.3).contains(&(bits_per_weight - bits)), "{flags}");
    }
}

#[test]
fn what_cannot_be_unpacked_is_refused_by_name() {
    let rig = Rig::take();
    let refusal = |folder: &std::path::Path, flags| {
        format!("{:#}", rig.try_load("cpu", folder, flags).err().unwrap())
    };
    assert!(refusal(&rig::model("awq"), "--quantize int8").contains("quantised already, with AWQ"));

    let folder = rig::model_with("gptq4", "unread", json!(0));
    let path = folder.path().join("model.safetensors");
    let tensors = Tensor::read_safetensors(&path).unwrap();
    let (_, group_indices) = tensors
        .iter()
        .find(|(name, _)| name.ends_with("1.mlp.up_proj.g_idx"))
        .unwrap();
    let _ = group_indices.get(0).fill_(7);
    Tensor::write_safetensors(&tensors, &path).unwrap();
    let message = refusal(folder.path(), "");
    assert!(message.contains("1.mlp.up_proj.g_idx does not give each group 32 columns"));
}

#[test]
fn the_weights_of_a_gguf_file_take_within_3_percent_of_its_size() {
    let rig = Rig::take();
    let path = rig::model("gguf/mixed.gguf");
    let file_bytes = path.metadata().unwrap().len();
    for flags in ["--dtype f16", "--dtype f16 --backend portable"] {
        let before = shim::card_memory(0).unwrap().allocated;
        let runner = rig.load("sim:1GiB", &path, flags);
        let planned = runner.plan.weights.0;
        assert!(
            planned.abs_diff(file_bytes) < file_bytes * 3 / 100,
            "{planned}"
        );
        // Each tensor is rounded up to 512 bytes, which shows in so small a model.
        let held = shim::card_memory(0).unwrap().allocated - before;
        assert!(
            held.abs_diff(planned) < 24 << 10,
            "{flags}: {held} for {planned}"
        );
    }
}
