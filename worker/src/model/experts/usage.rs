//! How often each of a layer's experts has been read lately.

use std::iter::Sum;

/// The counts are halved each time that this many steps have passed, so that they follow the
/// conversation.
const HALF_LIFE_STEPS: u32 = 1024;
/// Two counts must differ by this many standard deviations before one counts as larger. Experts that
/// are used alike then stay where they are.
const SIGNIFICANCE: f64 = 4.0;

/// A step reads an expert's weights once however many of its tokens take it, so steps are counted,
/// and not tokens. A prompt, which reads nearly all the experts, then changes little.
pub struct Usage {
    reads: Vec<u32>,
    steps: u32,
}

/// Recent reads of the experts that a GPU has now, and of those that the host has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ExpertReads {
    pub on_gpu: u64,
    pub on_host: u64,
}

impl Usage {
    pub fn new(num_experts: usize) -> Self {
        Self {
            reads: vec![0; num_experts],
            steps: 0,
        }
    }

    /// `rows` has each expert's number of routed rows in the step.
    pub fn note_step(&mut self, rows: &[usize]) {
        self.steps = (self.steps + 1) % HALF_LIFE_STEPS;
        for (reads, &rows) in self.reads.iter_mut().zip(rows) {
            if self.steps == 0 {
                *reads /= 2;
            }
            if rows > 0 {
                *reads += 1;
            }
        }
    }

    pub fn reads(&self, expert: usize) -> u32 {
        self.reads[expert]
    }

    /// How many more reads `one` has had than `other`, if chance does not explain that.
    pub fn clear_lead(&self, one: usize, other: usize) -> Option<u32> {
        let lead = self.reads[one].checked_sub(self.reads[other])?;
        let deviation = f64::from(self.reads[one] + self.reads[other]).sqrt();
        (f64::from(lead) > SIGNIFICANCE * deviation).then_some(lead)
    }
}

impl ExpertReads {
    /// The GPU's share of the reads, or 0 if there have been none.
    pub fn hit_rate(self) -> f32 {
        self.on_gpu as f32 / (self.on_gpu + self.on_host).max(1) as f32
    }
}

impl Sum for ExpertReads {
    fn sum<I: Iterator<Item = Self>>(layers: I) -> Self {
        layers.fold(Self::default(), |all, layer| Self {
            on_gpu: all.on_gpu + layer.on_gpu,
            on_host: all.on_host + layer.on_host,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lead_must_be_clear_and_an_old_one_fades() {
        let mut usage = Usage::new(3);
        for step in 0..200 {
            usage.note_step(&[5, usize::from(step % 10 > 0), 0]);
        }
        assert_eq!(usage.clear_lead(0, 1), None);
        assert_eq!(usage.clear_lead(0, 2), Some(200));
        assert_eq!(usage.clear_lead(2, 0), None);

        for _ in 0..4 * HALF_LIFE_STEPS {
            usage.note_step(&[0, 0, 0]);
        }
        assert_eq!(usage.clear_lead(0, 2), None);
    }
}
