//! The simulated GPU is as unforgiving as a real one.

use plimsoll_kernels::{KernelGroup, KernelVariant, NumberType, check::Suite};
use plimsoll_worker::{Error, device::shim};
use tch::{Kind, TchError, Tensor};

use crate::rig::Rig;

const MIB: i64 = 1 << 20;

fn message<T>(result: Result<T, TchError>) -> String {
    Error::from(result.err().unwrap()).to_string()
}

#[test]
fn memory_runs_out_at_the_cap_and_comes_back() {
    let rig = Rig::take();
    let bytes = (Kind::Uint8, rig.device("sim:500MiB").torch());
    shim::empty_cache().unwrap();
    let idle = shim::card_memory(0).unwrap();
    let held = Tensor::empty([120 * MIB], bytes);
    let error = Error::from(Tensor::f_empty([120 * MIB], bytes).unwrap_err());
    assert!(matches!(error, Error::OutOfMemory(_)));
    let error = Error::from(held.f_flip(0).unwrap_err());
    assert!(matches!(error, Error::OutOfMemory(_)));

    drop(held);
    let cached = shim::card_memory(0).unwrap();
    assert_eq!(cached.allocated, idle.allocated);
    assert!(cached.reserved >= 120 * MIB as u64);
    shim::empty_cache().unwrap();
    assert_eq!(shim::card_memory(0).unwrap().free, idle.free);
}

#[test]
fn new_memory_is_not_a_number() {
    let rig = Rig::take();
    let floats = (Kind::Float, rig.device("sim:1GiB").torch());
    for length in [10, 9 * MIB] {
        let fresh = Tensor::empty([length], floats);
        assert!(fresh.double_value(&[length - 1]).is_nan());
    }
}

#[test]
fn host_tensors_and_unchecked_operations_are_refused() {
    let rig = Rig::take();
    let on_host = Tensor::from_slice(&[1.0_f32, 2.0]);
    let on_gpu = on_host.to_device(rig.device("sim:1GiB").torch());
    assert!(message(on_gpu.f_mul(&on_host)).contains("same device"));
    let histogram = on_gpu.f_histogram(&on_gpu, None::<Tensor>, false);
    assert!(message(histogram).contains("does not know histogram"));
    assert_eq!(on_gpu.f_mul(&on_gpu).unwrap().double_value(&[1]), 4.0);
}

#[test]
fn a_bad_index_poisons_the_card() {
    let rig = Rig::take();
    let indices = Tensor::from_slice(&[0_i64, 2]).to_device(rig.device("sim:1GiB").torch());
    assert!(message(indices.f_index_select(0, &indices)).contains("device-side assert"));
    assert!(message(indices.f_mul(&indices)).contains("device-side assert"));
}

#[test]
fn turing_has_no_bf16_and_runs_only_its_own_form_of_the_kernels() {
    let rig = Rig::take();
    let card = rig.device("sim:1GiB@7.5");
    assert!(message(Tensor::f_empty([1], (Kind::BFloat16, card.torch()))).contains("8.0"));
    let variant = KernelVariant {
        numbers: NumberType::F16,
        is_turing: false,
    };
    let mistaken = card.kernels(0).unwrap().gpu(variant).unwrap();
    let checked = Suite::general().check(&*mistaken, KernelGroup::Norm);
    assert!(checked.unwrap_err().to_string().contains("7.5"));
}
