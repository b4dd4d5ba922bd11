//! What a request asks of a model's thinking, and the same in the terms of its chat template.

use plimsoll_proto::Failure;
use plimsoll_units::Tokens;
use serde_json::{Map, Value};

use super::capabilities::TemplateCapabilities;

#[derive(Debug, Clone, Copy, Default)]
pub struct Reasoning {
    pub is_enabled: Option<bool>,
    /// One of the three levels that templates know.
    pub effort: Option<&'static str>,
    pub budget: Option<Tokens>,
}

#[derive(Default)]
pub(super) struct TemplateTerms {
    pub variables: Map<String, Value>,
    pub budget: Option<Tokens>,
    /// What the template cannot do as it was asked.
    pub warning: Option<&'static str>,
}

impl Reasoning {
    /// Takes one of OpenAI's or Anthropic's words for an effort. Errors name `field`.
    pub fn with_effort(mut self, field: &str, word: &str) -> Result<Self, Failure> {
        match word {
            "" => {}
            "none" => self.is_enabled = self.is_enabled.or(Some(false)),
            "minimal" | "low" => self.effort = Some("low"),
            "medium" => self.effort = Some("medium"),
            "high" | "xhigh" | "max" => self.effort = Some("high"),
            _ => {
                let words = "none, minimal, low, medium, high, xhigh or max";
                let problem = format!("is {}, but must be {words}", Failure::quote(word));
                return Err(Failure::invalid(field, problem));
            }
        }
        Ok(self)
    }

    pub(super) fn in_terms_of(self, template: &TemplateCapabilities) -> TemplateTerms {
        let mut terms = TemplateTerms {
            budget: self.budget,
            ..TemplateTerms::default()
        };
        let is_implied = self.effort.is_some() || self.budget > Some(Tokens(0));
        let Some(is_enabled) = self.is_enabled.or(is_implied.then_some(true)) else {
            return terms;
        };
        if let Some(switch) = template.thinking_switch {
            terms.variables.insert(switch.to_owned(), is_enabled.into());
        }

        let can_stop = template.thinking_switch.is_some();
        let mut effort = self.effort.filter(|_| template.takes_effort);
        if is_enabled && template.thought_format.is_none() {
            terms.warning = Some("the model's chat template has no thoughts, so it does not think");
        } else if is_enabled && effort != self.effort {
            terms.warning = Some("the model's chat template has no levels of reasoning effort");
        } else if !is_enabled && !can_stop && template.takes_effort {
            effort = effort.or(Some("low"));
            terms.warning = Some("the model cannot be kept from thinking; only its effort is set");
        } else if !is_enabled && !can_stop {
            terms.budget = Some(Tokens(0));
        }
        if let Some(effort) = effort {
            let name = "reasoning_effort".to_owned();
            terms.variables.insert(name, effort.into());
        }
        terms
    }
}
