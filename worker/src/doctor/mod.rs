//! Checks on a GPU what the tests can only check on the simulator.

mod kernels;
mod memory;
mod model;
mod passes;
mod speed;

use std::io::Write;

use anyhow::{Result, bail};
use plimsoll_kernels::Capability;
use plimsoll_plan::{Processor, device::DeviceChoice, options::EngineOptions};

pub use self::model::write_random_model;
use crate::device::{self, Device, shim};

/// Writes a line for each check, and returns whether all passed.
pub fn examine(choice: DeviceChoice, options: EngineOptions, out: &mut dyn Write) -> Result<bool> {
    let mut report = Report {
        out,
        all_passed: true,
    };
    report.note("libtorch", Ok(shim::torch_version()))?;
    let choice = if choice == DeviceChoice::Auto {
        DeviceChoice::Cuda(0)
    } else {
        choice
    };
    let (device, capability) = match open_gpu(choice, &options) {
        Ok(opened) => opened,
        Err(error) => {
            report.note("card", Err(error))?;
            return Ok(false);
        }
    };
    let description =
        device::describe(choice).map(|name| format!("{name}, compute capability {capability}"));
    report.note("card", description)?;
    kernels::check(&device, capability, &mut report)?;
    speed::check(&device, capability, &mut report)?;
    passes::check(&device, &options, &mut report)?;
    memory::check(device, options, &mut report)?;
    Ok(report.all_passed)
}

fn open_gpu(choice: DeviceChoice, options: &EngineOptions) -> Result<(Device, Capability)> {
    let device = Device::open(choice.into(), options)?;
    let Processor::Card(capability) = device.processor else {
        bail!("the CPU is not a card")
    };
    Ok((device, capability))
}

struct Report<'a> {
    out: &'a mut dyn Write,
    all_passed: bool,
}

impl Report<'_> {
    fn note(&mut self, check: &str, finding: Result<String>) -> Result<()> {
        self.all_passed &= finding.is_ok();
        match finding {
            Ok(found) => self.line("ok", check, &found),
            Err(error) => self.line("FAILED", check, &format!("{error:#}")),
        }
    }

    fn line(&mut self, verdict: &str, check: &str, text: &str) -> Result<()> {
        let text = text.replace('\n', " ");
        Ok(writeln!(self.out, "{verdict:<6}  {check:<22}  {text}")?)
    }
}
