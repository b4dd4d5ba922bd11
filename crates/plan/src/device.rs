//! Devices and simulated faults, as flags name them.

use std::{fmt, str::FromStr};

use plimsoll_kernels::{Capability, Card, KernelGroup};

/// The most GPUs that one model may be split over.
pub const MAX_SPLIT: usize = 16;

/// One device, as `--device` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A card if there is one, or else the CPU.
    Auto,
    Cpu,
    /// An index among the cards that `CUDA_VISIBLE_DEVICES` shows.
    Cuda(usize),
    /// A simulated card.
    Sim(Card),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse =
            || format!("{text:?} is not a device; use auto, cpu, cuda:N, sim:SIZE or sim:SIZE@7.5");
        let lower = text.trim().to_ascii_lowercase();
        match lower.split_once(':') {
            None if lower == "auto" => Ok(Self::Auto),
            None if lower == "cpu" => Ok(Self::Cpu),
            None if lower == "cuda" => Ok(Self::Cuda(0)),
            Some(("cuda", index)) => index.trim().parse().map(Self::Cuda).map_err(|_| refuse()),
            Some(("sim", card)) => {
                let (memory, capability) = match card.split_once('@') {
                    Some((memory, capability)) => (memory, capability.parse()?),
                    None => (card, Capability::SIMULATED),
                };
                Ok(Self::Sim(Card {
                    memory: memory.parse()?,
                    capability,
                }))
            }
            _ => Err(refuse()),
        }
    }
}

/// Parses back to the same choice.
impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Sim(Card { memory, capability }) => {
                // A size is shown with its unit only if that loses no bytes.
                let short = memory.to_string().replace(' ', "");
                if short.parse() == Ok(*memory) {
                    write!(f, "sim:{short}")?;
                } else {
                    write!(f, "sim:{}", memory.0)?;
                }
                if *capability == Capability::SIMULATED {
                    Ok(())
                } else {
                    write!(f, "@{capability}")
                }
            }
        }
    }
}

/// The devices of one worker: a single one, or GPUs over which it splits its model. The first is
/// its main device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkerDevices(Vec<DeviceChoice>);

impl WorkerDevices {
    pub fn new(devices: Vec<DeviceChoice>) -> Result<Self, String> {
        if devices.is_empty() || devices.len() > MAX_SPLIT {
            return Err(format!("a worker can have from 1 to {MAX_SPLIT} devices"));
        }
        for (index, device) in devices.iter().enumerate().skip(1) {
            match (devices[0], device) {
                (_, DeviceChoice::Cuda(_)) if devices[..index].contains(device) => {
                    return Err(format!("{device} is named twice for one worker"));
                }
                (DeviceChoice::Cuda(_), DeviceChoice::Cuda(_))
                | (DeviceChoice::Sim(_), DeviceChoice::Sim(_)) => {}
                (first, _) => {
                    return Err(format!(
                        "a model cannot be split over {first} and {device}; join cards, as in \
                         cuda:0+cuda:1, or simulated cards"
                    ));
                }
            }
        }
        Ok(Self(devices))
    }

    pub fn main(&self) -> DeviceChoice {
        self.0[0]
    }

    pub fn all(&self) -> &[DeviceChoice] {
        &self.0
    }
}

impl From<DeviceChoice> for WorkerDevices {
    fn from(device: DeviceChoice) -> Self {
        Self(vec![device])
    }
}

impl FromStr for WorkerDevices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::new(text.split('+').map(str::parse).collect::<Result<_, _>>()?)
    }
}

impl fmt::Display for WorkerDevices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(DeviceChoice::to_string).collect();
        f.write_str(&names.join("+"))
    }
}

/// What a simulated card does when it looks up one token, for rehearsing failures.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SimFault {
    pub token: u32,
    /// If the GPU does not hang, it fails as a device-side assert does.
    pub hangs: bool,
}

impl FromStr for SimFault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text
            .split_once(':')
            .map(|(kind, token)| (kind, token.parse()))
        {
            Some((kind @ ("crash" | "hang"), Ok(token))) => Ok(Self {
                token,
                hangs: kind == "hang",
            }),
            _ => Err(format!(
                "{text:?} is not a fault; write one like crash:250 or hang:250"
            )),
        }
    }
}

impl fmt::Display for SimFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.hangs { "hang" } else { "crash" };
        write!(f, "{kind}:{}", self.token)
    }
}

/// How a simulated card runs Plimsoll's CUDA kernels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SimKernels {
    /// Each kernel's plain reference, which is quick.
    #[default]
    Reference,
    /// Each kernel's own source, compiled for the CPU. It is slow, and needs a C++ compiler.
    Source,
    /// The references, but these kernels write nothing.
    Skip(KernelGroup),
    /// The references, but these kernels end the process.
    Crash(KernelGroup),
}

impl FromStr for SimKernels {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        match lower.split_once(':') {
            None if lower == "reference" => Ok(Self::Reference),
            None if lower == "source" => Ok(Self::Source),
            Some(("skip", group)) => group.parse().map(Self::Skip),
            Some(("crash", group)) => group.parse().map(Self::Crash),
            _ => Err(format!(
                "{text:?} is not a way to run kernels; use reference, source, skip:NAME or \
                 crash:NAME"
            )),
        }
    }
}

impl fmt::Display for SimKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reference => write!(f, "reference"),
            Self::Source => write!(f, "source"),
            Self::Skip(group) => write!(f, "skip:{group}"),
            Self::Crash(group) => write!(f, "crash:{group}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_shown_in_a_form_that_parses_back() {
        for (text, shown) in [
            ("AUTO", "auto"),
            (" cpu", "cpu"),
            ("cuda", "cuda:0"),
            ("cuda:3", "cuda:3"),
            ("sim:11.72 gib", "sim:11.72GiB"),
            ("sim:4GiB@7.5", "sim:4GiB@7.5"),
            ("sim:4GB", "sim:4000000000"),
        ] {
            let device: DeviceChoice = text.parse().unwrap();
            assert_eq!(device.to_string(), shown);
            assert_eq!(shown.parse(), Ok(device));
        }
    }

    #[test]
    fn only_cards_of_one_kind_can_be_joined() {
        let shown = |text: &str| {
            text.parse()
                .map(|devices: WorkerDevices| devices.to_string())
        };
        assert_eq!(shown("CUDA:1 + cuda").unwrap(), "cuda:1+cuda:0");
        assert_eq!(shown("sim:2GiB+sim:2GiB").unwrap(), "sim:2GiB+sim:2GiB");
        for text in [
            "cuda:0+",
            "cuda+cuda:0",
            "cuda:0+cpu",
            "auto+auto",
            "sim:1GiB+cuda:0",
        ] {
            assert!(shown(text).is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_device_is_refused() {
        for text in [
            "",
            "gpu",
            "cuda:-1",
            "cuda:",
            "sim",
            "sim:",
            "sim:4GiB@8",
            "cpu:0",
        ] {
            assert!(text.parse::<DeviceChoice>().is_err(), "{text}");
        }
    }
}
